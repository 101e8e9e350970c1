"""Runs that are stopped, killed or lose a worker, and go on."""

import signal
import time

import pytest

import nibble
from tests.core.ledger.samples import column, rows
from tests.waiting import until

UPDATES = 12


@pytest.fixture
def held(arguments, tmp_path):
    """A run whose reward waits while the file `hold` exists, from the sixth update's first prompt on."""
    marks = tmp_path / "marks"
    marks.mkdir()

    def reward(answer, prompt):
        (marks / prompt).touch()
        while (tmp_path / "hold").exists() and len(list(marks.iterdir())) > 24:
            time.sleep(0.05)
        return None if prompt == "7?" else len(set(answer))

    (tmp_path / "hold").touch()
    schedule = {"updates": UPDATES, "checkpoint_every": 3, "max_staleness": 0}
    changes = {"reward": reward, "dataset": [f"{n}?" for n in range(4 * UPDATES + 1)], "schedule": schedule}
    return (
        arguments | changes | {"monitor": False, "grading": {"timeout": 600}, "eval": {"dataset": ["3?"], "every": 2}}
    )


def start(arguments):
    run = nibble.train(**arguments)
    marks = arguments["out"].with_name("marks")
    until(lambda: len(list(marks.iterdir())) > 24 and len(run.sql("from steps")) >= 4)
    return run


def release(arguments):
    arguments["out"].with_name("hold").unlink(missing_ok=True)


def assert_whole(run, evaluations_lost=0):
    assert (run.status, run.verify(checkpoints=True).ok) == ("finished", True)
    assert column(run.path, "select step from steps") == list(range(1, UPDATES + 1))
    evaluated, due = column(run.path, "select step from evals"), range(0, UPDATES + 1, 2)
    assert evaluated == [step for step in due if step in evaluated]
    assert len(evaluated) >= len(due) - evaluations_lost
    once = "select count(distinct prompt), count(distinct group_id), count(*) from rollouts where trained"
    assert rows(run.path, once) == [(4 * UPDATES, 4 * UPDATES, 16 * UPDATES)]
    assert column(run.path, "select distinct count(*) from rollouts where trained group by step") == [16]
    assert column(run.path, "select max(n) from (select count(*) n from rollouts group by group_id)") == [4]


def test_a_killed_and_resumed_run_ends_with_the_weights_of_an_unbroken_one(held, family, tmp_path):
    run = start(held)
    assert "1 of 1 prompts are also in the training set" in column(run.path, "select message from events")[0]
    for process in family():
        process.kill()
    with pytest.raises(nibble.RunError, match="unsealed"):
        run.wait()
    release(held)
    resumed, unbroken = (nibble.train(**held, resume=True), nibble.train(**held | {"out": tmp_path / "unbroken"}))
    assert_whole(resumed.wait())
    assert 4 in column(run.path, "select step from rollouts where reason = 'superseded'")
    ends = [(each.wait().checkpoint / "model.safetensors").read_bytes() for each in (resumed, unbroken)]
    assert ends[0] == ends[1]


@pytest.mark.slow
def test_after_a_preemption_the_prompts_in_flight_are_trained_on_once(held, family):
    held |= {"algorithm": "ppo", "lora": {"rank": 1}, "schedule": held["schedule"] | {"max_staleness": 2}}
    run = nibble.train(**held)
    until(lambda: len(run.sql("from steps")) >= 2)
    for process in family():
        process.send_signal(signal.SIGTERM)
    assert run.wait().status == "stopped"
    release(held)
    with pytest.raises(nibble.ConfigError, match=r"seed.*0.*1"):
        nibble.train(**held, resume=True, seed=1)
    assert_whole(resumed := nibble.train(**held, resume=True).wait(), evaluations_lost=1)
    assert column(run.path, "select count(*) from rollouts where reason = 'superseded'") == [0]
    assert column(run.path, "select max(staleness) from rollouts")[0] <= 2
    assert (resumed.checkpoint / "merged/model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("role", ["engine", "learner"])
def test_a_killed_worker_is_replaced_and_the_run_finishes(role, held, family):
    run = start(held)
    [victim] = family(f"nibble-{role}")
    if role == "engine":  # so that it dies with work in hand
        victim.suspend()
        release(held)
        time.sleep(3)
    victim.kill()
    until(lambda: column(run.path, "select message from events where kind = 'replaced'"))
    release(held)
    assert_whole(run.wait())
    [told] = column(run.path, "select message from events where kind = 'replaced'")
    assert (told.startswith(f"the {role} was killed by signal 9"), family()) == (True, [])
    assert max(column(run.path, "select logprob_gap from steps")) < 0.05


@pytest.mark.slow
def test_an_engine_that_cannot_work_fails_the_run_with_the_fix(arguments, family):
    run = nibble.train(**arguments | {"cache": {"gigabytes": 1e-6}})
    with pytest.raises(nibble.RunError, match=r"cache\.gigabytes: .* raise it"):
        run.wait()
    assert (run.status, run.verify().ok, family()) == ("failed", True, [])
