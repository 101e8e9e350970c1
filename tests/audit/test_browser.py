"""The report and the viewer in real Chromium. A test also fails on a console error, or a request to anywhere else."""

import contextlib
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

import nibble
from benchmarks.agent_runs import Plan, simulate
from tests.audit import runs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")]
expect.set_options(timeout=60_000)
viewer_only = pytest.mark.parametrize("visit", ["viewer"], indirect=True)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(params=["report", "viewer"])
def visit(browser, request, tmp_path):
    troubles = []

    def go(run, beside=(), link="", **options):
        if request.param == "report":
            url = run.write_report(tmp_path / "page.html", beside=beside).as_uri()
        else:
            url = opened.enter_context(run.view(0, beside=beside)).url
        page = opened.enter_context(browser.new_page(**options))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(str(error)))
        page.on("request", lambda asked: asked.url.startswith(url) or troubles.append(asked.url))
        page.goto(url + link)
        expect(page.get_by_text("What grew, and what was favoured")).to_be_attached()
        return page

    with contextlib.ExitStack() as opened:
        yield go
        assert troubles == []


def status(page):
    return page.locator("#rollouts [role=status]")


@pytest.fixture(scope="module")
def polluted(tmp_path_factory):
    return runs.sums(tmp_path_factory.mktemp("polluted"), broken_from=20)


def test_filter_search_sort_and_open_a_group(visit, polluted):
    page = visit(polluted)

    def count(where):
        return len(polluted.sql(f"from rollouts where {where}"))

    expect(page.get_by_text("bad since step 20")).to_be_visible()
    page.get_by_label("Outcome", exact=True).select_option("any failure")
    expect(status(page)).to_have_text(f"{count('reward is null')} of 1,920 match.")
    page.get_by_label("Search").fill("35 PLUS 15")
    expect(status(page)).to_have_text(f"{count('reward is null and step = 25 and group_id = 5')} of 1,920 match.")
    page.get_by_label("Outcome", exact=True).select_option("any outcome")
    page.get_by_label("Order").select_option("highest reward")
    expect(page.locator("#rollouts tbody tr").first).to_contain_text("It is 50")
    page.locator("#rollouts tbody tr").first.click()
    expect(page.locator("dialog .grid .card")).to_have_count(8)
    expect(page.locator("dialog")).to_contain_text("image runner-3 not found")


def test_the_calculator_follows_its_assumptions(visit, polluted):
    page = visit(polluted)
    page.get_by_label("GPUs").fill("64")
    page.get_by_label("hours to the alarm").fill("0.5")
    expect(page.locator("output")).to_have_text("$1,120.00")
    page.get_by_label("GPUs").fill("-1")
    expect(page.locator("output")).to_have_text("Give numbers from 0 up")


def test_the_keyboard_alone_reads_a_chart_and_opens_a_rollout(visit, polluted):
    page = visit(polluted)
    page.locator("#curves svg").first.press("Home")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#curves .readout").first).to_contain_text("step 2:")
    page.keyboard.press("/")
    page.keyboard.type("12 plus 11")
    expect(status(page)).to_have_text("8 of 1,920 match.")
    while not (page.evaluate("document.activeElement.ariaLabel") or "").startswith("Open rollout"):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("dialog")).to_contain_text("Step 2, maths, group 1")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()


def test_a_phone_needs_no_sideways_scrolling_and_the_theme_switches(visit, polluted):
    page = visit(polluted, viewport={"width": 360, "height": 740}, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 21)")
    page.get_by_label("Switch between light and dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(247, 247, 244)")


def test_a_published_index_fits_a_phone(browser, tmp_path):
    copy = runs.sums(tmp_path / "run", steps=1).publish(tmp_path / "copy")
    with browser.new_page(viewport={"width": 360, "height": 740}) as page:
        page.goto((copy.path / "index.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_runs_are_compared_on_one_page(visit, polluted, tmp_path):
    page = visit(polluted, [runs.sums(tmp_path / "other", lr=3e-6).path])
    expect(page.locator("#curves svg").first.locator("path")).to_have_count(2)
    expect(page.locator("table").first).to_contain_text("0.000003")
    page.get_by_role("button", name="other").click()
    expect(page.locator("#account")).to_contain_text("no outage")


def test_a_comparison_shows_every_setting_that_differs_without_scrolling(visit, tmp_path):
    for name in "ab":
        nibble.record(tmp_path / name, config={f"option_{n}": name * 64 for n in range(20)}, monitor=False).close()
    box = visit(nibble.open(tmp_path / "a"), [tmp_path / "b"], viewport={"width": 360, "height": 740}).locator(
        "#comparison .scroll"
    )
    expect(box).to_contain_text("option_19")
    assert box.evaluate("(e) => [e.scrollHeight - e.clientHeight, e.scrollWidth - e.clientWidth]") == [0, 0]


def test_the_page_shows_each_claim_of_the_verdict(visit, tmp_path):
    run = runs.outage(tmp_path)
    rows = visit(run).locator("#claims tr")
    expect(rows).to_have_text([f"{c.name}{c.status}{c.detail}{c.command}" for c in run.verify().claims])


def test_only_the_signature_of_a_clean_run_is_green(visit, tmp_path):
    page = visit(runs.sums(tmp_path, steps=12))
    expect(page.locator(".pill.good")).to_have_text(["Intact and sealed"])
    expect(page.locator("#account")).to_contain_text("unchecked")


@pytest.mark.parametrize(
    ("back_to", "pill", "shaded"), [(None, "4 polluted updates", 1), (10, "4 updates rolled back", 0)]
)
def test_only_updates_that_are_in_the_weights_are_shaded(visit, tmp_path, back_to, pill, shaded):
    page = visit(runs.outage(tmp_path, back_to=back_to))
    expect(page.locator(".pill").nth(1)).to_have_text(pill)
    expect(page.locator("#curves svg").first.locator("path")).to_have_count(1)
    expect(page.locator("#curves svg").first.locator("rect")).to_have_count(shaded)


def test_a_warnings_example_opens_on_a_click(visit, tmp_path):
    page = visit(runs.hacked(tmp_path))
    page.get_by_label("Open example").first.click()
    expect(page.locator("dialog [aria-current=true]")).to_contain_text("All tests pass.")


def test_typed_numbers_never_become_the_runs_saving(visit, polluted, tmp_path):
    expect(visit(polluted).get_by_text("What the alarm saved")).to_have_count(0)
    run = runs.outage(tmp_path, status="stopped")
    page = visit(run)
    page.get_by_label("GPUs").fill("1000")
    expect(page.locator(".card", has_text="What the alarm saved")).to_contain_text(f"${run.report().spend_avoided:.2f}")


def test_markup_and_control_codes_appear_as_text(visit, tmp_path):
    page = visit(runs.hostile(tmp_path / "run"))
    page.get_by_label("Search").fill("sunny")
    expect(status(page)).to_have_text("4 of 168 match.")
    page.locator("#rollouts tbody tr").first.click()
    expect(page.locator("dialog .turn.assistant").first).to_contain_text("<script>window.hacked=1</script>[red]␛[2J")
    page.keyboard.press("Escape")
    page.get_by_label("Search").fill("<script>window.hacked")
    expect(status(page)).to_have_text("168 of 168 match.")
    page.get_by_label("Marks on the curves").get_by_role("link").first.click()
    expect(status(page)).to_have_text("160 of 168 match.")
    page.evaluate("(text) => go(linkWith({ host: text, env: text, outcome: text, run: text }))", runs.HOSTILE)
    expect(page.get_by_label("Clear the host filter")).to_contain_text("<script>")
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (runs.empty, "This run has no rollouts."),
        (runs.unrewarded, "nothing to plot"),
        (runs.withheld, "It is withheld"),
    ],
)
def test_a_run_with_little_in_it_gets_a_sensible_report(make, told, visit, tmp_path):
    text = visit(make(tmp_path / "run")).locator("main").inner_text()
    assert (told in text, "NaN" in text, "undefined" in text, "null" in text) == (True, False, False, False)


def test_scans_are_shown_as_text_and_lead_to_their_rollouts(visit, tmp_path):
    simulate(tmp_path, Plan(seed=1, steps=45, groups=6, onset=20, rise=8))
    run = nibble.open(tmp_path)
    saved = run.scan("grader|<img src=x onerror=alert>", worked="^200", name="door")
    page = visit(run)
    expect(page.locator("#scans")).to_contain_text("grader\\.internal")
    expect(page.locator("#scans")).to_contain_text("<img src=x onerror=alert>")
    page.locator("#scans").get_by_label("Open example").first.click()
    expect(page.locator("dialog")).to_contain_text("grader.internal")
    page.keyboard.press("Escape")
    page.get_by_text("List the rollouts that match").last.click()
    expect(status(page)).to_have_text(f"{saved.matches} of 2,160 match.")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return runs.agent(tmp_path_factory.mktemp("agent"))


def test_a_search_reaches_the_middle_of_a_transcript_and_can_be_limited_to_one_part(visit, agent):
    page = visit(agent)
    page.get_by_label("Search").fill("key")
    expect(status(page)).to_have_text("6 of 6 match.")
    for part, ids in [("thinking", "04"), ("tool calls", "15"), ("tool results", "26"), ("prompts", "")]:
        page.get_by_label("Look in").select_option(part)
        expect(page.get_by_label("Open rollout")).to_have_text(list(ids))


def test_a_transcript_is_whole_with_its_thinking_readable_calls_fields_and_group(visit, agent):
    page = visit(agent)
    page.get_by_label("Open rollout 1").click()
    chosen = page.locator("dialog [aria-current=true]")
    expect(chosen.locator(".thinking pre")).to_have_text("Where is the box?")
    assert chosen.locator(".call pre").inner_text() == 'grep "KEY" a/b\nls'
    assert (chosen.inner_text().count("so "), "room" in chosen.inner_text()) == (18_000, True)
    expect(page.locator("dialog .rollout")).to_have_count(3)


def test_a_rollout_opens_at_the_first_hit_in_the_part_that_was_searched(visit, agent):
    page = visit(agent, link="#q=the+box&part=tool_results&rollout=1")
    expect(page.locator("dialog [aria-current=true] .tool mark")).to_be_in_viewport()


def test_a_long_prompt_shows_its_question_and_opens_if_the_search_hit_it(visit, tmp_path):
    with nibble.record(tmp_path / "run", monitor=False) as rec:
        prompt = [
            {"role": "system", "content": "Obey. " * 500 + "No refunds."},
            {"role": "user", "content": runs.HOSTILE},
        ]
        rec.log(step=1, prompt=prompt, completion="No.", reward=1.0)
    page = visit(nibble.open(tmp_path / "run"), link="#rollout=0", viewport={"width": 360, "height": 740})
    expect(page.locator("dialog summary")).to_contain_text("<script>window.hacked=1</script>", use_inner_text=True)
    assert page.evaluate("group.scrollWidth - group.clientWidth") == 0
    page.evaluate("location.hash = 'rollout=0&q=refunds'")
    expect(page.locator("dialog mark")).to_be_in_viewport()


def test_the_arrow_keys_go_through_the_list_and_across_its_pages(visit, tmp_path):
    page = visit(runs.sums(tmp_path / "run", steps=2), link="#env=code&rollout=114")  # the 50th: 32 to 63, then from 97
    chosen = page.locator("dialog [aria-current=true]")
    expect(page.locator("dialog [rel=next]")).to_be_visible()
    page.keyboard.press("ArrowRight")
    expect(chosen).to_contain_text("rollout 115")
    expect(page.locator("#rollouts")).to_contain_text("page 2 of 2")
    page.locator("dialog [rel=prev]").click()
    expect(chosen).to_contain_text("rollout 114")


def test_a_link_to_an_evaluations_answer_needs_only_its_id(visit, agent):
    page = visit(agent, link=f"#rollout={agent.evaluation().best[0].id}")
    expect(page.locator("dialog")).to_contain_text("An unseen answer")


def test_every_view_has_a_link_and_back_and_forward_follow_them(visit, agent):
    page = visit(agent)
    page.get_by_label("from step").fill("2")
    expect(status(page)).to_have_text("3 of 6 match.")
    page.get_by_label("Open rollout 4").click()
    page.get_by_role("link", name="group 0").click()
    expect(page.locator("dialog [aria-current=true]")).to_have_count(0)
    page.go_back()
    page.reload()
    expect(page.locator("dialog [aria-current=true]")).to_contain_text("rollout 4")
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    page.go_back()
    expect(status(page)).to_have_text("6 of 6 match.")
    page.go_forward()
    expect(page.get_by_label("from step")).to_have_value("2")
    page.evaluate("location.hash = 'rollout=99'")
    expect(page.locator("dialog")).to_contain_text("No such rollout")


def test_a_link_to_a_section_stays_there_while_the_page_fills(visit, polluted):
    page = visit(polluted, link="#at=rollouts")
    expect(page.get_by_label("Search")).to_be_in_viewport()


def test_evaluation_answers_can_be_read_on_a_phone(visit, agent):
    page = visit(agent, viewport={"width": 360, "height": 740}, has_touch=True)
    page.get_by_label("Kind").select_option("evaluations")
    expect(status(page)).to_have_text("1 of 1 match.")
    page.get_by_label("Open rollout").tap()
    expect(page.locator("dialog")).to_contain_text("An unseen answer")
    assert page.evaluate("[document.documentElement, group].map((e) => e.scrollWidth - e.clientWidth)") == [0, 0]


def test_an_evaluation_has_its_results_in_place_of_the_sections_on_training(visit, tmp_path):
    page = visit(runs.evaluation(tmp_path / "run"))
    expect(page.locator(".tiles .card", has_text="Rollouts")).to_have_text("Rollouts61 failed")
    expect(page.locator("#results")).to_contain_text("20.0% of answers")
    expect(page.locator("nav a:visible")).to_have_text(["Rollouts", "Provenance"])
    expect(page.locator("main h2:visible")).to_have_text(["Rollouts", "Provenance"])
    page.locator("#results dt:text-is('worst') + dd a").first.click()
    expect(page.locator("dialog [aria-current=true]")).to_contain_text("<script>window.hacked=1</script>")


@pytest.mark.parametrize("in_training", [0, 3])
def test_accuracy_on_prompts_that_were_trained_on_is_not_called_held_out(visit, tmp_path, in_training):
    with nibble.record(tmp_path / "run", monitor=False) as rec:
        for step in (1, 2):
            rec.log(step=step, group=0, prompt="p", completion="a", reward=1.0)
            rec.end_step(step)
            rec.end_eval(step, samples=10, accuracy=0.5, in_training=in_training)
    page = visit(nibble.open(tmp_path / "run"))
    expect(page.get_by_text("Accuracy, not all held out" if in_training else "Held-out accuracy,")).to_be_visible()
    expect(page.locator(".tiles").get_by_text("not held out")).to_have_count(int(in_training > 0))


def test_a_comparison_marks_only_the_run_whose_accuracy_is_not_held_out(visit, tmp_path):
    for name, in_training in (("a", 0), ("b", 3)):
        with nibble.record(tmp_path / name, monitor=False) as rec:
            rec.end_eval(0, samples=10, accuracy=0.5, in_training=in_training)
    page = visit(nibble.open(tmp_path / "a"), [tmp_path / "b"])
    cells = page.locator("#comparison tr", has_text="accuracy").locator("td")
    expect(cells).to_have_text(["accuracy", "50%", "50%, not held out"])


def test_an_alarm_leads_to_its_own_failures(visit, polluted):
    page = visit(polluted)
    page.locator("#curves svg").first.locator(".mark circle").first.click()
    expect(status(page)).to_have_text(f"{len(polluted.sql('from rollouts where reward is null'))} of 1,920 match.")
    page.get_by_label("Open example").first.click()
    expect(page.locator("dialog [aria-current=true]")).to_contain_text("image runner-3 not found")


def test_a_rollback_is_marked_on_the_curves(visit, tmp_path):
    page = visit(runs.outage(tmp_path / "run", back_to=10))
    page.get_by_label("Marks on the curves").get_by_role("link", name="back").click()
    expect(page.get_by_label("from step")).to_have_value("11")
    expect(page.locator("#rollouts tbody tr").first).to_contain_text("rolled back")


def test_a_count_says_when_it_is_of_a_sample(visit, request, tmp_path):
    page = visit(runs.sums(tmp_path / "run", steps=50))
    told = {
        "report": "2,000 of the 2,000 in this page's sample match. The run has 3,200.",
        "viewer": "3,200 of 3,200 match.",
    }
    expect(status(page)).to_have_text(told[request.node.callspec.params["visit"]])


@viewer_only
def test_the_viewer_follows_a_run_while_it_grows(visit, tmp_path):
    with nibble.record(tmp_path, monitor=False) as rec:
        for step in range(1, 11):
            runs.log_step(rec, step)
        rec.flush()
        page = visit(nibble.open(tmp_path))
        page.get_by_label("Outcome", exact=True).select_option("any failure")
        expect(status(page)).to_have_text("0 of 640 match.")
        runs.log_step(rec, 11, broken=True)
        rec.flush()
        expect(status(page)).to_have_text("32 of 704 match.")
        expect(page.get_by_text("bad since step 11")).to_be_visible()


def test_a_loops_own_metric_is_drawn_and_stays_unfolded_when_the_page_is_drawn_again(visit, tmp_path):
    with nibble.record(tmp_path / "run", monitor=False) as rec:
        for step in range(3):
            rec.log(step=step, prompt="p", completion="c", reward=1)
            rec.end_step(step, **{"<b>kl</b>": step / 4})
    page = visit(nibble.open(tmp_path / "run"))
    page.get_by_text("Other metrics of each step").click()
    page.evaluate("draw()")
    expect(page.locator("#curves details[open] .card", has_text="<b>kl</b>")).to_contain_text("0.5")


def test_another_page_can_neither_read_nor_frame_the_viewer(browser, agent, tmp_path):
    other = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    with agent.view(0) as viewer, other, browser.new_page() as page:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        (tmp_path / "index.html").write_text(f'<iframe src="{viewer.url}"></iframe>')
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        read = page.evaluate("(url) => fetch(url).then((reply) => reply.text(), () => null)", f"{viewer.url}api/runs")
        assert (read, page.frames[1].locator("#page").count()) == (None, 0)
        other.shutdown()
