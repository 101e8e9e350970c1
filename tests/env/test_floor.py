"""A rollout that hung or crashed its grader gets the lower of 0 and its group's lowest reward."""

import pytest

import nibble
from nibble.backends.trl import record
from nibble.core.outcomes import Fault, Outcome
from nibble.env.grades import Grade, with_floor
from tests.core.ledger.samples import column

HUNG = Grade(Outcome.TIMEOUT, Fault.MODEL)


def scored(reward):
    return Grade(Outcome.COMPLETED, Fault.NONE, reward)


@pytest.mark.parametrize(
    ("grades", "rewards"),
    [
        ([scored(0.5), HUNG], [0.5, 0.0]),
        ([HUNG, scored(-2.0), scored(1.0)], [-2.0, -2.0, 1.0]),
        ([HUNG, HUNG], [0.0, 0.0]),
        ([Grade(Outcome.TIMEOUT, Fault.UNKNOWN), scored(-1.0)], [None, -1.0]),
        ([Grade(Outcome.GRADER_ERROR, Fault.INFRASTRUCTURE), HUNG], [None, 0.0]),
        ([Grade(Outcome.TRUNCATED, Fault.MODEL, 0.25), scored(-1.0)], [0.25, -1.0]),
    ],
)
def test_only_a_model_fault_with_no_reward_gets_the_floor(grades, rewards):
    assert [grade.reward for grade in with_floor(grades)] == rewards


@pytest.mark.slow
def test_trl_trains_on_the_floor_of_the_weighted_sum(tiny, tmp_path):
    from tests.runs.peers.test_trl import make

    def correct(completions, **_):
        hung = nibble.ModelTimeoutError("looped")
        return [-3.0, hung, 1.0, nibble.SandboxError("down"), 1.0, 1.0, 1.0, hung]

    def bonus(completions, **_):
        return [10.0] * 8  # its weight is 0.1

    options = {"per_device_train_batch_size": 8, "max_steps": 1, "scale_rewards": "none"}
    trainer = make(tiny, tmp_path / "trl", rewards=(correct, bonus), **options)
    with record(trainer, tmp_path / "run", leave_out_failures=True):
        trainer.train()
    assert column(tmp_path / "run", "select reward from rollouts where reward is not null") == [-2, -2, 2, 2, 2, 2, 0]
    assert column(tmp_path / "run", "select outcome from rollouts where reward is null") == ["sandbox_error"]
    advantages = column(tmp_path / "run", "select advantage from rollouts where trained")
    assert advantages == pytest.approx([-4 / 3, -4 / 3, 8 / 3, 0.5, 0.5, 0.5, -1.5])
