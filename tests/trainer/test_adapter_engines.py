"""Several LoRA adapters on one base model in the torch engine, against each adapter as peft runs it."""

import numpy as np
import pytest
import torch

from nibble.config.settings import Cache, Lora, Sampling
from nibble.trainer.inference.adapter_engines import AdapterEngines
from nibble.trainer.inference.runner_choice import paged_runner, unpaged_reason
from nibble.trainer.inference.runners import PlainRunner
from nibble.trainer.inference.torch_engine import TorchEngine
from nibble.trainer.learner.adapters import Adapter
from nibble.trainer.learner.ranks import Ranks
from tests.tiny import tiny_model
from tests.trainer.test_engine import drain, generate, plain_logprobs, request

LORA, NAMES = Lora(rank=2, alpha=6), ("a", "b")


def make_engines(model):
    def one():
        runner = PlainRunner(model) if unpaged_reason(model.config) else paged_runner(model, 50, 64, has_hooks=True)
        return TorchEngine(runner, Sampling(max_new_tokens=8), Cache(), frozenset(), 16)

    return AdapterEngines(model, {name: one() for name in NAMES}, LORA)


def save_adapters(family, folder, seed=0):
    """Saves a random adapter under each name. Returns, by name, a peft model that has that adapter."""
    models = {name: tiny_model(family) for name in NAMES}
    for number, (name, model) in enumerate(models.items()):
        adapter = Adapter(model, LORA, seed + number)
        for weight in (parameter for path, parameter in model.named_parameters() if "lora_B" in path):
            weight.data.normal_(0, 0.1)
        adapter.save(folder / name, Ranks(model.device), merged=False)
    return models


@pytest.fixture
def engines(tmp_path):
    """Engines that have one request of 3 answers for each adapter, with the ids 0 and 1."""
    save_adapters("llama", tmp_path)
    engines = make_engines(tiny_model("llama"))
    engines.load_adapters(tmp_path, 0)
    for number, name in enumerate(NAMES):
        engines.add(request(number, 5, adapter=name, stream=True))
    return engines


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_answer_is_sampled_from_the_newest_version_of_its_own_adapter(family, device, tmp_path):
    engines = make_engines(tiny_model(family).to(device))
    requests = [request(number, 5, adapter=name) for number, name in enumerate(NAMES)]
    for version in (0, 1):
        models = save_adapters(family, tmp_path / str(version), seed=10 * version)
        engines.load_adapters(tmp_path / str(version), version)
        answers = generate(engines, requests)
        assert [answer.versions.tolist() for answer in answers] == [[version] * 8] * 6
        for answer in answers:
            asked = requests[answer.request]
            expected = plain_logprobs(models[asked.adapter], asked.prompt, answer.tokens)
            np.testing.assert_allclose(answer.logprobs, expected, atol=1e-4)


def test_the_probe_is_scored_by_each_adapter_in_turn(tmp_path):
    engines, models, probe = make_engines(tiny_model("llama")), save_adapters("llama", tmp_path), np.int32([5, 9, 12])
    engines.load_adapters(tmp_path, 0)
    expected = np.concatenate([plain_logprobs(model, probe[:1], probe[1:]) for model in models.values()])
    np.testing.assert_allclose(engines.probe(probe), expected, atol=1e-4)


def test_the_answers_of_every_adapter_are_streamed(engines):
    engines.step()
    assert [piece.request for piece in engines.take_streamed()] == [0, 0, 0, 1, 1, 1]


def test_an_answer_of_the_second_adapter_can_be_cancelled(engines):
    engines.step()
    assert len(engines.cancel((1, 2)).tokens) == 1
    assert [(answer.request, answer.index) for answer in drain(engines)] == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]


@pytest.mark.parametrize("finish", [drain, AdapterEngines.abort])
def test_no_answer_is_lost_when_a_later_adapter_runs_out_of_memory(finish, engines, monkeypatch):
    def out_of_memory():
        raise torch.OutOfMemoryError("injected")

    for _ in range(7):  # so that the first adapter's answers end in the step that fails
        engines.step()
    with monkeypatch.context() as patch:
        patch.setattr(engines._engines["b"], "step", out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            engines.step()
    engines.shrink()
    assert sorted(answer.request for answer in finish(engines)) == [0, 0, 0, 1, 1, 1]
