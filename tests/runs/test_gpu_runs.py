"""Whole runs on whatever GPUs the machine has."""

import contextlib

import pytest

import nibble
from tests.runs import test_recovery as recovery
from tests.runs.serving import Server, adapters
from tests.runs.test_recovery import held  # noqa: F401

pytestmark = pytest.mark.gpu

TORCH = {"gpus": None, "placement": {"engine": "torch"}, "cache": {"gigabytes": 0.1}}
ONE_GPU = TORCH | {"gpus": 1}  # so that the run has one worker of each kind


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"algorithm": "ppo", "loss": {"kl": 0.01}},
        {"lora": {"rank": 4}, "sampling": {"max_new_tokens": 8, "top_p": 0.9}},
    ],
    ids=["grpo", "ppo with kl", "lora with top_p"],
)
def test_a_run_learns_on_the_gpus(arguments, changes):
    run = nibble.train(**arguments | TORCH | {"schedule": {"updates": 30}} | changes).wait()
    report = run.report()
    assert report.last_reward > report.first_reward + 0.3
    assert report.cost > 0
    assert run.verify().ok


def test_a_synchronous_run_on_the_gpus_repeats_exactly(arguments, tmp_path):
    same = arguments | TORCH | {"schedule": {"updates": 6, "max_staleness": 0}}
    runs = [nibble.train(**same | {"out": tmp_path / name}) for name in "ab"]
    first, again = ((run.wait().checkpoint / "model.safetensors").read_bytes() for run in runs)
    assert first == again


def test_a_killed_run_on_a_gpu_resumes_to_the_same_weights(held, family, tmp_path):  # noqa: F811
    recovery.test_a_killed_and_resumed_run_ends_with_the_weights_of_an_unbroken_one(held | ONE_GPU, family, tmp_path)


@pytest.mark.parametrize("role", ["engine", "learner"])
def test_a_killed_worker_on_a_gpu_is_replaced(role, held, family):  # noqa: F811
    recovery.test_a_killed_worker_is_replaced_and_the_run_finishes(role, held | ONE_GPU, family)


def test_a_server_on_a_gpu_trains_one_adapter_and_leaves_the_other(tiny, tmp_path):
    words = (*adapters(tiny), "placement.engine=torch", "cache.gigabytes=0.1")
    with contextlib.closing(Server(tmp_path, *words, gpus=1)) as server:

        def logprobs():
            return {name: server.chat(name, seed=1, logprobs=True).choices[0].logprobs for name in "ab"}

        before, done = logprobs(), server.client.train([server.group(), server.group()])
        assert (done["trained_rollouts"], done["logprob_drift"] < 1e-3) == (8, True)
        assert [own == before[name] for name, own in logprobs().items()] == [False, True]
    assert nibble.open(tmp_path).verify().ok
