"""Whole runs on whatever GPUs the machine has."""

import pytest

import nibble

pytestmark = pytest.mark.gpu

TORCH = {"gpus": None, "placement": {"engine": "torch"}, "cache": {"gigabytes": 0.1}}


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
