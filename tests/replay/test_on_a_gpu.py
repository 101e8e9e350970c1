"""Replay on a GPU, and replay of runs that a GPU sampled and trained."""

import pytest
import torch

import nibble
from nibble.replay.noise import gumbel
from nibble.replay.vllm_noise import murmur3, splitmix64
from tests.replay.forger import Lab
from tests.replay.test_honest_runs import STALE, Game, assert_agrees, train

pytestmark = pytest.mark.gpu

GPU, CPU = torch.device("cuda"), torch.device("cpu")
ON_THE_GPU = {"gpus": 1, "placement": {"engine": "torch", "precision": "bf16"}, "cache": {"gigabytes": 0.1}}
CASES = {
    "fp32": {"placement": {"engine": "torch", "precision": "fp32"}, "schedule": STALE},
    "bf16 with kl": {"schedule": STALE, "loss": {"kl": 0.05}, "eval": {"dataset": ["a?"]}},
    "bf16 lora with top_p": {"lora": {"rank": 4}, "sampling": {"top_p": 0.9, "temperature": 0.7}},
    "bf16 ppo on a game": {"algorithm": "ppo", "reward": None, "env": Game, "sampling": {"max_new_tokens": 60}},
}


@pytest.mark.parametrize("name", CASES)
def test_a_run_from_a_gpu_agrees_on_either_device(name, call, tmp_path):
    run = train(call, tmp_path, **ON_THE_GPU | CASES[name]).wait()
    for device in (GPU, CPU):
        result = assert_agrees(run, device=str(device))
        print(device, result.largest, result.weights)


def test_an_evaluation_from_a_gpu_agrees_until_an_answer_is_invented(call, writer, tmp_path):
    asked = {name: call[name] for name in ("model", "reward", "dataset", "sampling")}
    run = nibble.evaluate(**asked | ON_THE_GPU, eval={"samples": 2, "threshold": 0.75}, out=tmp_path / "run")
    result = run.replay(device=str(GPU))
    assert (result.disagree, result.seeded, [each.ok for each in result.evals]) == ([], 80, [True])

    lab = Lab(run.path, tmp_path / "forged")
    rollout = lab.find("eval_rollout", step=0)[0]
    tokens = [5] * len(rollout["token_ids"])
    lab.rewrite(rollout, tokens, writer.tokenizer, writer.logprobs(lab.prompt(rollout), tokens))
    [found] = lab.sign().replay(device=str(GPU)).disagree
    assert (found.id, "its seed gives" in found.cause) == (rollout["id"], True)


def test_a_run_from_the_cpu_agrees_on_a_gpu(honest):
    assert_agrees(honest, device=str(GPU))


def test_the_noise_is_the_same_on_either_device():
    def noises(device):
        own = gumbel([(2**63 - 1, 3, position) for position in range(8)], 151_936, device)
        return [own, *(sampler(2**63 - 1, 7, range(8), 151_936, device) for sampler in (murmur3, splitmix64))]

    for on_the_gpu, expected in zip(noises(GPU), noises(CPU), strict=True):
        torch.testing.assert_close(on_the_gpu.cpu(), expected, atol=1e-4, rtol=0)
