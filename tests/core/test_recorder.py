"""What a wrapped loop logs, and what a reader gets back."""

import asyncio
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nibble
from nibble.core import keys
from nibble.core.ledger import writer
from tests.core.ledger.samples import column, go_on, grade, rows, same, small_run, values, write_steps

ENDING = "select outcome, fault, reward, reported_reward from rollouts"
BROKEN = ("grader_error", "infrastructure", None, None)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def test_each_way_to_log_a_rollout_gives_its_row_of_the_outcome_table(out):
    cases = [
        ({"reward": 1}, ("completed", "none", 1.0, None)),
        ({"reward": np.float32(-0.5)}, ("completed", "none", -0.5, None)),
        ({"reward": {"reward": 0.0, "length": -2.0}}, ("completed", "none", 0.0, None)),
        ({"reward": 0.25, "outcome": "truncated"}, ("truncated", "model", 0.25, None)),
        ({"outcome": "timeout", "fault": "model"}, ("timeout", "model", 0.0, None)),
        ({"outcome": "crashed", "reward": -3}, ("crashed", "model", -3.0, None)),
        ({"outcome": "timeout", "reward": 0.0}, ("timeout", "unknown", None, 0.0)),
        ({"outcome": "sandbox_error", "reward": 1.0}, ("sandbox_error", "infrastructure", None, 1.0)),
        ({"outcome": "cancelled"}, ("cancelled", "none", None, None)),
        ({}, ("ungraded", "none", None, None)),
        ({"error": "no engine"}, ("engine_error", "infrastructure", None, None)),
        ({"error": nibble.ModelCrashError("ate the memory")}, ("crashed", "model", 0.0, None)),
        ({"error": KeyError("x"), "completion": "4"}, BROKEN),
        *(({"reward": bad}, BROKEN) for bad in (None, math.nan, -math.inf, "1", [1, 2], {"score": 1})),
        ({"outcome": "completed"}, BROKEN),
    ]
    with nibble.record(out) as rec:
        for group, (fields, _) in enumerate(cases):
            rec.log(step=0, group=group, **fields)
    assert rows(out, ENDING) == [expected for _, expected in cases]


def test_the_floor_is_the_lowest_reward_of_the_same_group(out):
    with nibble.record(out) as rec:
        rec.log(step=0, group=0, reward=-2.0)
        rec.log(step=0, group=1, reward=-5.0)
        rec.log(step=0, group=0, outcome="crashed")
    assert column(out, "select reward from rollouts") == [-2, -5, -2]


@pytest.mark.parametrize(
    ("error", "completion", "ending"),
    [
        (nibble.SandboxError("down"), "4", ("sandbox_error", "infrastructure", None)),
        (TimeoutError("slow"), "4", ("timeout", "unknown", None)),
        (nibble.ModelTimeoutError("looped"), "4", ("timeout", "model", 0.0)),
        (OSError("no engine"), None, ("engine_error", "infrastructure", None)),
        (ValueError("bad rubric"), "", ("grader_error", "infrastructure", None)),
        (KeyboardInterrupt("stop"), "4", ("cancelled", "none", None)),
    ],
)
def test_an_exception_in_a_rollout_is_recorded_and_raised_again(out, error, completion, ending):
    with nibble.record(out) as rec, pytest.raises(type(error)), rec.rollout(step=0) as ro:  # noqa: PT012
        ro.completion = completion
        raise error
    [(*found, text)] = rows(out, "select outcome, fault, reward, error from rollouts")
    assert (tuple(found), str(error) in text) == (ending, True)


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"outcome": "sandbox"}, "use one of completed"),
        ({"outcome": "completed", "fault": "model", "reward": 1}, "use none"),
        ({"step": -1}, "whole number"),
        ({"step": "3"}, "whole number"),
    ],
)
def test_a_senseless_call_is_refused_and_the_recorder_goes_on(out, fields, told):
    with nibble.record(out) as rec:
        with pytest.raises(nibble.NibbleError, match=told):
            rec.log(**{"step": 0} | fields)
        rec.log(step=0, reward=1.0)
    assert nibble.open(out).verify().rollouts == 1


def test_extra_fields_keep_their_types(out):
    with nibble.record(out) as rec:
        rec.log(step=0, n=np.int64(7), ok=np.bool_(False), pair=np.array([1, 2]), odd=object(), name="025")
        rec.log(step=0, share=0.5, advantage="high")
    first, second = rows(out, "select n, ok, pair, name, share, extra_advantage, odd from rollouts")
    assert same(list(first[:6]), [7, False, [1, 2], "025", None, None])
    assert "object object" in str(first[6])
    assert second == (None, None, None, None, 0.5, "high", None)
    assert rows(out, "select typeof(n), typeof(ok), typeof(pair) from rollouts limit 1") == [
        ("BIGINT", "BOOLEAN", "BIGINT[]")
    ]


@settings(max_examples=25)
@given(st.lists(values, min_size=1, max_size=20))
def test_any_logged_value_reads_back_even_when_its_type_changes(tmp_path_factory, logged):
    out = tmp_path_factory.mktemp("values") / "run"
    with nibble.record(out, monitor=False) as rec:
        for step, value in enumerate(logged):
            rec.log(step=step, changing=value, **{f"own{step}": value})
        rec.log(step=0, changing=[{}])  # so that the column is JSON, in which 1 and 1.0 stay apart
    for step, (changing, *own) in enumerate(rows(out, "select changing, columns('^own') from rollouts")[:-1]):
        expected = logged[step]
        assert same(changing, expected) or (changing is None and math.isnan(expected))
        assert same(own[step], expected) or (own[step] is None and math.isnan(expected))


def test_chat_messages_with_tool_calls_can_be_queried_and_are_copied_when_logged(out):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    messages = [call, {"role": "tool", "content": "4\x00"}]
    with nibble.record(out) as rec:
        rec.log(step=0, prompt=[{"role": "user", "content": "2+2"}], completion=messages, reward=1.0)
        messages.clear()
    query = "select completion ->> '$[0].tool_calls[0].function.name', json_columns from rollouts"
    assert rows(out, query) == [("add", "prompt,completion")]


def test_threads_and_tasks_lose_and_double_nothing_when_the_queue_is_full(out, monkeypatch):
    monkeypatch.setattr(writer, "QUEUE_SIZE", 100_000)

    async def tasks(rec):
        async def one(number):
            async with rec.rollout(step=0, number=number) as ro:
                await asyncio.sleep(0)
                ro.reward = 1.0

        await asyncio.gather(*map(one, range(4000, 5000)))

    with nibble.record(out) as rec, ThreadPoolExecutor(8) as pool:
        looped = pool.submit(asyncio.run, tasks(rec))
        list(pool.map(lambda number: rec.log(step=0, number=number, completion="x" * 100), range(4000)))
        looped.result()
    assert sorted(column(out, "select number from rollouts")) == list(range(5000))


def test_a_live_run_shows_what_was_flushed_and_commits_unasked(out):
    with nibble.record(out) as rec:
        run = nibble.open(out)
        first = rec.log(step=0, reward=1.0, pending=True)
        rec.flush()
        assert (run.verify().intact, run.verify().sealed, run.status) == (True, False, "open")
        assert rows(out, "select trained, reason from rollouts") == [(False, "pending")]
        rec.settle(first, step=2, trained=True, advantage=0.5, staleness=1)
        for _ in range(600):
            if run.sql("select trained from rollouts").trained[0]:
                break
            threading.Event().wait(0.1)
        assert rows(out, "select step, trained, advantage, reason from rollouts") == [(2, True, 0.5, None)]


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError("boom"), "failed"), (KeyboardInterrupt(), "stopped"), (SystemExit(0), "stopped")]
)
def test_leaving_by_an_exception_seals_the_run_with_that_status(out, error, status):
    with pytest.raises(type(error)), nibble.record(out) as rec:  # noqa: PT012
        rec.log(step=0, reward=1.0)
        raise error
    run = nibble.open(out)
    assert (run.status, run.verify().ok, run.verify().rollouts) == (status, True, 1)
    assert type(error).__name__ in run.reason
    with pytest.raises(nibble.LedgerError, match="closed"):
        rec.log(step=1)


def test_a_recorder_that_is_never_closed_is_sealed_at_exit(out):
    script = f"import nibble; nibble.record({str(out)!r}).log(step=0, reward=1.0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (nibble.open(out).status, nibble.open(out).verify().rollouts) == ("stopped", 1)


def test_a_resume_goes_on_with_new_ids(out):
    small_run(out, status="stopped")
    with go_on(out) as rec:
        write_steps(rec, [2])
    verdict = nibble.open(out).verify()
    assert (verdict.ok, verdict.changed, verdict.rollouts) == (True, False, 6)
    assert column(out, "select count(distinct id) from rollouts") == [6]
    assert column(out, "select step from steps") == [0, 1, 2]


def test_a_rewind_undoes_the_later_steps_and_keeps_their_rollouts_as_superseded(out):
    with nibble.record(out) as rec:
        write_steps(rec, [1, 2, 3])
        rec.log(step=3, reward=1.0, trained=False, reason="tied")
        rec.end_eval(3, samples=1, accuracy=1.0)
        rec.rewind(1)
        write_steps(rec, [2])
    assert rows(out, "select step, trained, reason from rollouts where reward = 1") == [
        (1, True, None),
        (2, False, "superseded"),
        (3, False, "superseded"),
        (3, False, "tied"),
        (2, True, None),
    ]
    assert (column(out, "select step from steps"), rows(out, "from evals")) == ([1, 2], [])


def test_a_folder_with_a_run_is_refused_unless_it_can_be_resumed(out, tmp_path):
    small_run(out, status="stopped")
    with pytest.raises(nibble.ConfigError, match="resume=True"):
        nibble.record(out)
    keys.make_key(tmp_path / "other.key")
    with pytest.raises(nibble.LedgerError, match="needs the key that signed the run"):
        go_on(out, key=tmp_path / "other.key")
    with go_on(out), pytest.raises(nibble.ConfigError, match="another writer"):
        go_on(out)
    with pytest.raises(nibble.ConfigError, match="finished, which is final"):
        go_on(out)
    assert nibble.open(out).verify().ok


def test_a_resume_with_changes_is_refused_with_the_difference_or_goes_on_the_record(out):
    small_run(out, status="failed")
    with pytest.raises(nibble.ConfigError, match=r"lr.*0\.1.*0\.2"):
        nibble.record(out, config={"lr": 0.2}, reward=grade, resume=True)
    with pytest.raises(nibble.ConfigError, match="code have changed"):
        nibble.record(out, config={"lr": 0.1}, reward=lambda answer: 1.0, resume=True)
    with nibble.record(out, config={"lr": 0.2}, reward=grade, resume=True, allow_changes=True) as rec:
        write_steps(rec, [2])
    verdict = nibble.open(out).verify()
    assert (verdict.ok, [period.first_step for period in verdict.fingerprints]) == (True, [0, 2])
    assert "on a resume, from step 2" in str(verdict)


def test_saved_weights_are_checked_against_their_digests(out):
    with nibble.record(out) as rec:
        (out / "checkpoints/one").mkdir(parents=True)
        (out / "checkpoints/one/weights").write_bytes(b"abc")
        rec.checkpoint(1, out / "checkpoints/one")
        with pytest.raises(nibble.NibbleError, match="not inside the run"):
            rec.checkpoint(1, out.parent)
    assert column(out, "select sha256[:8] from checkpoints") == ["ba7816bf"]  # FIPS 180-2's example
    assert nibble.open(out).verify(checkpoints=True).checkpoint_files == 1
    (out / "checkpoints/one/weights").write_bytes(b"abd")
    [problem] = nibble.open(out).verify(checkpoints=True).problems
    assert problem.startswith("checkpoints/one/weights: was changed")
