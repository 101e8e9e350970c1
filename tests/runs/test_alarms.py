"""What the bundled trainer does about alarms, in whole runs on a tiny model."""

import random
import time

import numpy as np
import pytest

import nibble
from tests.core.ledger.samples import column, rows
from tests.waiting import until

ENDLESS = {"updates": 100_000, "patience": 100_000}


def breaking(arguments, flag, broken, **changes):
    """A run whose reward turns to `broken` while `flag` exists, once it has made six updates."""

    def reward(answer):
        time.sleep(0.005)
        return broken() if flag.exists() else len(set(answer)) % 2

    run = nibble.train(**arguments | {"reward": reward, "schedule": ENDLESS} | changes)
    until(lambda: len(run.sql("from steps")) >= 6)
    flag.touch()
    return run


def down():
    raise nibble.SandboxError("image not found")


def test_a_grader_that_silently_turns_to_zero_is_named_within_five_updates(arguments, tmp_path, capfd):
    schedule = ENDLESS | {"checkpoint_every": 2, "keep_checkpoints": 1}
    run = breaking(arguments, tmp_path / "flag", lambda: 0.0, monitor={"on_alarm": "stop"}, schedule=schedule).wait()
    [(step, scope, cause, checkpoint)] = rows(run.path, "select step, scope, cause, checkpoint from alarms")
    [last_good] = column(run.path, "select max(step) from canaries where reward > 0")
    assert (scope, step - last_good <= 5, "the grader changed" in cause) == ("grader", True, True)
    assert (run.status, run.verify().ok, run.reason.startswith("an alarm in grader")) == ("stopped", True, True)
    assert (run.path / checkpoint).is_dir()
    assert (run.path / checkpoint != run.checkpoint, "ALARM at step" in capfd.readouterr().err) == (True, True)


@pytest.mark.slow
def test_an_outage_stops_the_run_though_no_update_lands(arguments, tmp_path):
    run = breaking(arguments, tmp_path / "flag", down, monitor={"on_alarm": "stop"}).wait()
    assert (run.status, "image not found" in run.reason, run.verify().ok) == ("stopped", True, True)
    assert run.checkpoint.name == f"step-{len(run.sql('from steps')):06d}"
    assert column(run.path, "select count(*) from events where kind = 'alarm_stop'") == [1]


@pytest.mark.parametrize("broken", [pytest.param(down, marks=pytest.mark.slow), lambda: 0.0], ids=["outage", "zeros"])
def test_a_pause_lasts_until_the_environment_is_healthy_again(arguments, tmp_path, broken):
    def events(kind):
        return column(run.path, f"select epoch(time) from events where kind = '{kind}'")

    run = breaking(arguments, tmp_path / "flag", broken, monitor={"on_alarm": "pause"})
    try:
        until(lambda: events("paused") and len([t for t in events("probe") if t > events("paused")[0]]) >= 3)
        held = len(run.sql("from steps"))
        assert not events("unpaused")
        (tmp_path / "flag").unlink()
        until(lambda: len(run.sql("from steps")) >= held + 3)
    finally:
        run.stop()
    [start], [end] = events("paused"), events("unpaused")
    during = f"epoch(time) between {start} and {end}"
    assert column(run.path, f"select count(*) from steps where {during}")[0] <= 1  # the one in hand
    reasons = column(run.path, f"select distinct reason from rollouts where {during}")
    assert reasons == ["paused"] or (not reasons and broken is not down)  # canaries alone probe a grader
    assert rows(run.path, "select active from alarms") == [(False,)]


@pytest.mark.slow
@pytest.mark.parametrize("broken", [down, lambda: 0.0], ids=["outage", "zeros"])
def test_a_pause_outlives_the_learner(arguments, tmp_path, family, broken):
    def count(kind):
        return len(run.sql(f"from events where kind = '{kind}'"))

    def half_broken():
        return broken() if broken is not down or random.random() < 0.5 else random.random()

    schedule = ENDLESS | {"checkpoint_every": 2}
    run = breaking(arguments, tmp_path / "flag", half_broken, monitor={"on_alarm": "pause"}, schedule=schedule)
    try:
        until(lambda: count("paused") and count("probe") >= 2)
        syncs = count("weights")
        family("nibble-learner")[0].kill()
        until(lambda: count("replaced") and count("weights") > syncs)
        probes, steps = count("probe"), len(run.sql("from steps"))
        until(lambda: count("probe") >= probes + 3 or len(run.sql("from steps")) > steps)
        since_replaced = "from steps where time > (select time from events where kind = 'replaced')"
        assert len(run.sql(since_replaced)) == 0
        (tmp_path / "flag").unlink()
        until(lambda: len(run.sql(since_replaced)))
    finally:
        run.stop()


@pytest.mark.slow
def test_a_noisy_judge_and_a_policy_that_really_gets_worse_raise_no_alarm(arguments):
    def reward(answer):
        return len(set(answer)) / 8 + random.gauss(0, 0.15)

    changes = {"reward": reward, "schedule": {"updates": 40, "patience": 99}}
    run = nibble.train(**arguments | changes | {"optimizer": {"lr": 0.5}}).wait()  # a rate that wrecks the model
    rewards = column(run.path, "select reward from steps")
    assert np.mean(rewards[-10:]) < rewards[0] - 0.2
    assert (rows(run.path, "from alarms"), column(run.path, "select count(*) from canaries")[0] > 200) == ([], True)


@pytest.mark.slow
def test_with_the_monitor_off_there_is_no_process_and_no_canary(arguments):
    run = nibble.train(**arguments | {"monitor": False}).wait()
    assert (rows(run.path, "from canaries"), (run.path / "monitor").exists()) == ([], False)
