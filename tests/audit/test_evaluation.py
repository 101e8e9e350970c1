"""What `nibble eval RUN` says of a stored evaluation, and of two as pairs."""

import json

import pytest

import nibble
from nibble.audit.evaluation.pairs import paired_interval
from tests.audit.runs import HOSTILE, empty, evaluation, log_evaluation, log_step
from tests.cli.test_reading import command


def evaluated(out, rewards, **options):
    with nibble.record(out, monitor=False) as rec:
        log_evaluation(rec, rewards, **options)
    return nibble.open(out)


def test_the_figures_leave_failures_out(tmp_path):
    rewards = {"a": [1.0, 1.0], "b": [1.0, -1.0], "c": [0.0, 0.0], "d": [0.0, None]}
    found = evaluated(tmp_path / "run", rewards).evaluation()
    assert found.accuracy == pytest.approx(1.5 / 4)
    assert found.failed == 1
    assert found.pass_at[2].value == pytest.approx(2 / 3)
    assert found.tied == pytest.approx(2 / 3)
    assert found.truncated == pytest.approx(1 / 7)
    assert [each.answer for each in found.best] == ["a earns 1.0", "b earns 1.0"]
    assert found.worst[0].answer == "b earns -1.0"


def test_an_evaluation_keeps_its_own_threshold_after_a_resume_changes_it(tmp_path):
    for step, threshold in enumerate((0.5, 0.9)):
        more = {"resume": True, "allow_changes": True} if step else {}
        rec = nibble.record(tmp_path, config={"eval": {"threshold": threshold}}, monitor=False, **more)
        rec.log_eval(step=step, group=0, prompt="p", completion="a", reward=0.6)
        rec.end_eval(step, samples=1, accuracy=float(threshold < 0.6))
        rec.close("stopped")
    run = nibble.open(tmp_path)
    assert [run.evaluation(step).threshold for step in (0, 1)] == [0.5, 0.9]
    pair = run.evaluation(against_step=0).against
    assert (pair.accuracy, pair.other_accuracy) == (0, 1)
    assert "0.9 here, and 0.5 there" in pair.notes[0]


@pytest.mark.parametrize(("logged", "read"), [(2, 2), (0, 0), (None, None), (True, None), (-1, None), ("2", None)])
def test_only_a_count_of_prompts_in_training_is_taken_for_one(tmp_path, logged, read):
    with nibble.record(tmp_path, monitor=False) as rec:
        rec.end_eval(0, samples=4, accuracy=0.5, in_training=logged)
    run = nibble.open(tmp_path)
    assert (run.evaluation().in_training, run.report().evals[0].in_training) == (read, read)


def test_the_first_error_is_shown_as_text(tmp_path):
    with nibble.record(tmp_path, monitor=False) as rec:
        for error in (None, "Traceback\nno \x1b[2J image", "later"):
            rec.log_eval(step=0, prompt="p", outcome="sandbox_error", error=error)
        rec.end_eval(0, samples=0, accuracy=None, failed=3)
    assert nibble.open(tmp_path).evaluation().first_error == "Traceback\nno \x1b[2J image"
    printed = command("eval", tmp_path).stdout
    assert ("the first was: no" in printed, "\x1b" in printed) == (True, False)


def test_prompts_are_paired_by_their_text_whatever_their_order_or_system_message(tmp_path):
    evaluated(tmp_path / "a", {"p": [0.0], "q": [1.0], "r": [0.0], "s": [None], "t": [1.0], "u": [0.0]})
    evaluated(tmp_path / "b", {"u": [1.0], "t": [1.0], "s": [1.0], "r": [1.0], "q": [0.0], "p": [1.0]}, system="Think.")
    pair = json.loads(command("eval", tmp_path / "b", "--against", tmp_path / "a", "--json").stdout)["against"]
    counts = {name: pair[name] for name in ("prompts", "unpaired", "better", "worse")}
    assert counts == {"prompts": 5, "unpaired": 1, "better": 3, "worse": 1}
    assert pair["difference"] == pytest.approx(0.4)
    # The gaps 1, -1, 1, 0, 1 have a standard error of 0.4, and Student's t for 4 degrees of freedom is 2.776.
    assert pair["reward_difference_high"] == pytest.approx(0.4 + 2.776 * 0.4)


def test_the_interval_is_agresti_and_mins():
    # With half a pair more in each cell, 30 better and 10 worse of 100 become 30.5 and 10.5 of 102.
    half = 1.959964 * (41 - 20**2 / 102) ** 0.5 / 102
    assert paired_interval([1] * 30 + [-1] * 10 + [0] * 60) == pytest.approx((20 / 102 - half, 20 / 102 + half))


def test_a_few_prompts_that_all_improve_prove_nothing():
    assert paired_interval([1, 1])[0] < 0


def test_two_steps_of_one_run_compare(tmp_path):
    with nibble.record(tmp_path, monitor=False) as rec:
        log_evaluation(rec, {str(n): [0.0] for n in range(20)})
        log_evaluation(rec, {str(n): [float(n < 15)] for n in range(20)}, step=5)
    printed = command("eval", tmp_path, "--against-step", 0).stdout
    assert "higher: +75.0 points" in printed
    assert f"{tmp_path}, before training" in printed
    assert "choose among 0, 5" in command("eval", tmp_path, "--step", 3).stderr


def test_what_cannot_be_compared_is_refused(tmp_path):
    run = evaluated(tmp_path / "a", {"p": [1.0]})
    with pytest.raises(nibble.ConfigError, match="no graded prompt in common"):
        run.evaluation(against=evaluated(tmp_path / "b", {"q": [1.0]}))
    with pytest.raises(nibble.ConfigError, match="does not show its prompts"):
        run.evaluation(against=run.publish(tmp_path / "c", withhold_text=True).path)
    with pytest.raises(nibble.ConfigError, match="no finished evaluation"):
        run.evaluation(against=empty(tmp_path / "d"))
    with pytest.raises(nibble.ConfigError, match="of step 0 of one run"):
        run.evaluation(against_step=0)


def test_an_accuracy_that_a_loop_logged_with_no_answers_is_shown_as_it_is(tmp_path):
    with nibble.record(tmp_path / "own", monitor=False) as rec:
        rec.end_eval(1, samples=10, accuracy=0.8, failed=2)
    assert command("eval", tmp_path / "own").stdout.endswith("count in no figure\naccuracy  80.0%\n")
    assert (
        "no answers to pair" in command("eval", evaluation(tmp_path / "b").path, "--against", tmp_path / "own").stderr
    )


@pytest.mark.parametrize("words", ["smollm2-135m", "smollm2-135m math rows.csv", "runs/a dataset=rows.csv"])
def test_a_model_given_without_its_settings_name_gets_an_example(words):
    assert "nibble eval model=" in command("eval", *words.split()).stderr


def test_two_runs_as_arguments_get_the_command_that_compares_them():
    assert "nibble eval b --against a" in command("eval", "a", "b").stderr


def test_a_models_text_cannot_drive_the_terminal(tmp_path):
    shown = str(evaluated(tmp_path, {HOSTILE + "\naccuracy  100%": [1.0]}).evaluation())
    assert "\x1b" not in shown
    assert "\naccuracy  100% " not in shown


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("report", "rollouts  6: 4 completed, 1 sandbox_error, 1 truncated\nreward    0.500 on average\n"),
        ("watch", "accuracy 66.7% (95% interval"),
        ("monitor", "unchecked all else: this run is an evaluation"),
        ("verify", "6, all in evaluations"),
    ],
)
def test_each_command_speaks_of_an_evaluation_and_not_of_training(name, told, tmp_path):
    printed = command(name, evaluation(tmp_path / "run").path).stdout
    assert told in printed
    assert not [words for words in ("before training", "no rollout is", "final weights") if words in printed]
    assert printed.count("\nunchecked") <= 1


def test_a_scan_of_an_evaluation_is_refused_since_it_would_find_nothing(tmp_path):
    assert "nibble view" in command("scan", evaluation(tmp_path).path, "--match", "earns").stderr


def test_a_stopped_evaluation_reports_its_answers_and_no_figures(tmp_path):
    run = evaluation(tmp_path, finished=False)
    assert "rollouts  1: 1 completed\naccuracy  none, since not every prompt" in command("report", run.path).stdout
    assert "has not answered every prompt" in command("eval", run.path).stderr


def test_a_published_evaluation_without_text_keeps_its_figures(tmp_path):
    copy = evaluation(tmp_path / "run").publish(tmp_path / "copy", withhold_text=True).path
    assert "6 evaluation rollouts" in (copy / "index.html").read_text()
    page = (copy / "report.html").read_text()
    assert "pass@2" in page
    assert "earns" not in page


def test_a_setting_does_not_make_training_pass_for_an_evaluation(tmp_path):
    with nibble.record(tmp_path, config={"evaluation": True}, monitor=False) as rec:
        log_step(rec, 1)
    assert nibble.open(tmp_path).report().coverage["failures"] is None
    assert nibble.runs(tmp_path)[0].kind == "training"
