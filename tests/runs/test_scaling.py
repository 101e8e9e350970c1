"""Whole runs with several learners or engines on one machine, and the planner's estimate against real peaks."""

import time

import psutil
import pytest

import nibble
from benchmarks import workload
from nibble.trainer.placement.dry_run import plan_only
from tests.core.ledger.samples import column
from tests.runs.test_recovery import assert_whole, held, release, start  # noqa: F401
from tests.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_a_lost_rank_resumes_and_a_stopped_run_goes_on_with_fewer(held, family):  # noqa: F811
    held |= {"algorithm": "ppo"}
    run = start(held | {"placement": {"learners": 2, "transfer": "files"}})
    assert list(run.path.glob("transit/*/version-*/*.safetensors"))
    [second] = family("nibble-learner-")
    second.kill()
    until(lambda: column(run.path, "select message from events where kind = 'replaced'"))
    until(lambda: len(column(run.path, "select step from events where kind = 'weights' and step = 3")) == 2)
    assert run.stop().status == "stopped"
    assert (len(list(run.checkpoint.glob("training/*.distcp"))), (run.path / "transit").exists()) == (2, False)
    release(held)
    assert_whole(nibble.train(**held, resume=True, allow_changes=True).wait())
    assert max(column(run.path, "select logprob_gap from events where kind = 'weights'")) < 0.05
    assert family() == []


@pytest.mark.parametrize(
    "changes",
    [{}, {"lora": {"rank": 8}}, {"algorithm": "ppo", "loss": {"kl": 0.01}}, {"placement": {"learners": 2}}],
    ids=str,
)
def test_the_memory_estimate_is_within_a_quarter_of_the_peak(changes, tmp_path, family):
    arguments = changes | {
        "model": workload.MODEL,
        "gpus": 0,
        "sampling": {"max_new_tokens": 48, "ignore_eos": True},
        "batch": {"prompts": 2},
        "schedule": {"updates": 2},
    }
    run = nibble.train(reward=workload.reward, dataset=workload.questions(8), out=tmp_path / "run", **arguments)
    peak = 0
    while processes := family():
        try:
            peak = max(peak, sum(process.memory_full_info().pss for process in processes))
        except psutil.Error:
            continue
        time.sleep(1)
    estimate = plan_only(arguments).peak_bytes
    print(f"{changes}: estimated {estimate / 1e9:.1f} GB, measured {peak / 1e9:.1f} GB")
    assert run.wait().status == "finished"
    assert estimate == pytest.approx(peak, rel=0.25)
