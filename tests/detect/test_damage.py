"""The account of which updates an incident polluted, and of the checkpoint to go back to."""

import pytest

import nibble
from tests.core.ledger.samples import rows
from tests.detect.logs import log_steps, outage, save
from tests.detect.test_version_2 import read


@pytest.fixture
def rec(tmp_path):
    with nibble.record(tmp_path / "run", monitor=False) as recorder:
        yield recorder


def account(rec):
    rec.flush()
    return read(rec.path)


def test_updates_made_during_an_incident_are_polluted(rec):
    log_steps(rec, range(1, 30), outage(10, 13))
    assert account(rec).polluted_steps() == [10, 11, 12, 13]


@pytest.mark.parametrize("recovers_first", [True, False])
def test_updates_that_were_rolled_back_and_made_again_are_not(rec, recovers_first):
    log_steps(rec, range(1, 30 if recovers_first else 14), outage(10, 13))
    rec.rewind(8)
    log_steps(rec, range(9, 30))
    found = account(rec)
    assert found.polluted_steps() == []
    assert found.rolled_back_updates() == 4
    assert max(probability for step, probability in found.posteriors() if step > 20) < 0.5
    [alarm] = found.alarms()
    assert alarm.effect == "none: the 4 updates made during it were rolled back"
    assert "roll back to" not in str(alarm)


def test_a_rewind_into_the_incident_leaves_the_updates_before_it(rec):
    log_steps(rec, range(1, 14), outage(10))
    rec.rewind(11)
    log_steps(rec, range(12, 30))
    assert account(rec).polluted_steps() == [10, 11]


def test_updates_that_are_made_again_while_it_still_lasts_are_polluted(rec):
    log_steps(rec, range(1, 14), outage(10))
    rec.rewind(5)
    log_steps(rec, range(6, 30), outage(0, 7))
    assert account(rec).polluted_steps() == [6, 7]


def test_an_update_that_waited_for_the_recovery_is_clean(rec):
    log_steps(rec, range(1, 11), outage(10))
    for broken in [True] * 3 + [False] * 8:
        log_steps(rec, [11], outage(0 if broken else 99), end=False)
        rec.event("probe", step=11)
    log_steps(rec, [11, 12])
    assert account(rec).polluted_steps() == [10]


def test_an_alarm_names_one_checkpoint_whatever_is_recorded_later(rec):
    log_steps(rec, range(1, 10))
    save(rec, 4)
    log_steps(rec, [10], outage(10))
    assert account(rec).alarms()[0].checkpoint == "checkpoints/4"
    save(rec, 8)
    [alarm] = account(rec).alarms()
    assert (alarm.checkpoint, alarm.from_step) == ("checkpoints/4", 4)
    assert "rec.rewind(4)" in alarm.command


def test_an_alarm_names_no_checkpoint_of_an_undone_step(rec):
    log_steps(rec, range(1, 10))
    save(rec, 4)
    save(rec, 8)
    rec.rewind(4)
    log_steps(rec, range(5, 12), outage(10))
    assert account(rec).alarms()[0].checkpoint == "checkpoints/4"


@pytest.mark.parametrize(
    ("fields", "settled", "effect"),
    [
        ({"pending": True}, False, "were left out of training, so at most 1 update had fewer answers"),
        ({"pending": True}, True, "64 of the failures were scored"),
        ({"trained": False, "reward": 0.0}, None, "were left out of training"),
        ({"reward": 0.0}, None, "64 of the failures were scored"),
        ({}, None, "did not record whether it trained on them"),
    ],
)
def test_the_effect_tells_failures_that_were_left_out_from_those_that_were_scored(rec, fields, settled, effect):
    log_steps(rec, range(10))
    for id in [rec.log(step=10, group=n, outcome="sandbox_error", **fields) for n in range(64)]:
        if settled is not None:
            rec.settle(id, step=10, trained=settled)
    rec.end_step(10)
    rec.flush()
    [(found,)] = rows(rec.path, "select effect from alarms")
    assert effect in found


@pytest.mark.parametrize("ended", [[], [10, 20, 30]])
def test_steps_count_as_updates_in_a_loop_that_does_not_end_each(rec, ended):
    for step in range(1, 31):
        log_steps(rec, [step], outage(22, 24), end=step in ended)
    assert account(rec).polluted_steps() == [22, 23, 24]


def test_a_second_alarm_during_an_incident_names_the_checkpoint_before_the_first(rec):
    for step in range(1, 40):
        log_steps(rec, [step], lambda step, group: ["slow"] * 2 * (step >= 18) + ["no image"] * 3 * (step >= 32))
        if step % 5 == 0:
            save(rec, step)
    assert [(alarm.since_step, alarm.from_step) for alarm in account(rec).alarms()] == [(18, 15), (32, 15)]


def test_an_outage_that_goes_on_across_a_resume_names_the_checkpoint_before_it(tmp_path):
    for steps in (range(1, 26), range(26, 30)):
        with nibble.record(tmp_path, monitor=False, resume=True) as rec:
            for step in steps:
                log_steps(rec, [step], outage(18))
                if step % 5 == 0:
                    save(rec, step)
            rec.close("stopped")
    assert [alarm.from_step for alarm in read(tmp_path).alarms()] == [15, 15]


def test_a_graders_incident_lasts_until_its_scores_have_been_trained_on(tmp_path):
    step, waiting = 0, {}

    def reward(answer):
        return 0.0 if 10 <= step <= 12 else float(answer)

    with nibble.record(tmp_path, reward=reward, monitor={"canaries": 8}) as rec:
        for step in range(1, 30):
            answers = ["0", "1"] * 4
            waiting[step + 2] = [rec.log(step=step, completion=a, reward=reward(a), pending=True) for a in answers]
            for id in waiting.pop(step, []):
                rec.settle(id, step=step, trained=True)
            rec.end_step(step)
    assert {12, 13, 14} <= set(read(tmp_path).polluted_steps()) <= set(range(10, 16))


def test_an_outage_lasts_until_the_rollouts_that_were_made_in_it_have_been_trained_on(rec):
    """The last two updates have no rollouts of their own, as at the end of an asynchronous run."""
    waiting = {}
    for step in range(1, 16):
        if step <= 13:
            waiting[step + 2] = [rec.log(step=step, group=n, reward=1.0, pending=True) for n in range(16)]
            for n in range(16 * (step >= 10)):
                rec.log(step=step, group=n, outcome="sandbox_error")
        for id in waiting.pop(step, []):
            rec.settle(id, step=step, trained=True)
        rec.end_step(step)
    assert sorted(account(rec).polluted_steps()) == [10, 11, 12, 13, 14, 15]
