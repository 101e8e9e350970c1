"""Each architecture, as a small random model, against transformers' own log-probabilities and gradients."""

import numpy as np
import pytest
import torch

from nibble.trainer.learner import unpacked
from nibble.trainer.learner.scoring import Example, score
from nibble.trainer.learner.update import Learner
from nibble.trainer.messages import TrainingGroup
from nibble.trainer.models import attention, decoder
from nibble.trainer.models.families import PACKED, slow_path_reason
from nibble.trainer.placement.plan import Checkpointing
from tests.tiny import VOCABULARY, tiny_model
from tests.trainer.test_engine import generate, make_engine, plain_logprobs, request
from tests.trainer.test_learner import (
    distance,
    gradient,
    make_groups,
    make_learner,
    make_settings,
    plain_gradient,
)

EVERY = [*PACKED, "gemma3"]
UNPACKED = ["gpt2", "gemma2", "granite", "cohere", "phi"]  # capped, divided and multiplied logits; a biased head


@pytest.mark.parametrize("family", EVERY)
def test_packed_logprobs_and_gradients_match_transformers(family, device, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 5)
    model = tiny_model(family).to(device)
    groups = make_groups(model)
    items = [Example(group.prompt, answer, 1.0, 1.0) for group in groups for answer in group.answers]
    expected = np.concatenate([plain_logprobs(model, item.prompt, item.answer.tokens) for item in items])
    assert slow_path_reason(model.config) is None
    np.testing.assert_allclose(score(make_learner(model).model, items, 1.0).detach().cpu(), expected, atol=2e-4)
    for micro_tokens in (1000, 1):  # the second checkpoints every layer
        learner = make_learner(model, batch={"micro_tokens": micro_tokens})
        assert distance(gradient(learner, groups), plain_gradient(model, groups)) < 2e-4


@pytest.mark.parametrize("family", EVERY)
def test_the_engine_samples_what_transformers_scores_before_and_after_an_update(family, device):
    model, requests = tiny_model(family).to(device), [request(0, 5), request(1, 35, size=2)]
    engine, learner = make_engine(model, max_new_tokens=36, stop=()), make_learner(model)
    for version in (1, 2):
        answers = generate(engine, requests)
        for answer in answers:
            expected = plain_logprobs(model, requests[answer.request].prompt, answer.tokens)
            np.testing.assert_allclose(answer.logprobs, expected, atol=5e-4)
        learner.update([TrainingGroup(requests[0].prompt, tuple(answers[:3]), (1.0, -1.0, 0.5))])
        engine.load(dict(learner.weights()), version)
        model.load_state_dict(learner.model.state_dict())


@pytest.mark.parametrize("family", EVERY)
def test_in_bf16_engine_and_learner_agree(family, device):
    model, asked = tiny_model(family, initializer_range=0.1).to(device), request(0, 20, size=4)
    learner = make_learner(model, torch.bfloat16, sampling={"temperature": 1.0})
    answers = generate(make_engine(model.bfloat16(), max_new_tokens=20), [asked])
    metrics = learner.update([TrainingGroup(asked.prompt, tuple(answers), (1.0, -1.0, 0.5, 0.2))])
    assert metrics["logprob_drift"] < 0.03
    assert 0 < metrics["grad_norm"] < 1e4


@pytest.mark.parametrize("family", UNPACKED)
def test_a_model_that_cannot_be_packed_never_holds_whole_logits(family, monkeypatch):
    monkeypatch.setattr(unpacked, "LOGITS_IN_FP32", 4 * len(VOCABULARY))
    model, rows = tiny_model(family), []
    groups, learner = make_groups(model), make_learner(model, batch={"micro_tokens": 15})
    learner.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[-2]))
    assert slow_path_reason(model.config)
    assert distance(gradient(learner, groups), plain_gradient(model, groups)) < 1e-4
    assert max(rows) == 4


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_still_scored_rightly():
    model = tiny_model("gpt2")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 3))
    groups = make_groups(model)
    assert distance(gradient(make_learner(model), groups), plain_gradient(model, groups)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("held", "planned_for", "checkpointed"), [(0, 31, 4), (16, 31, 2), (31, 31, 0), (0, 1000, 3)])
def test_a_long_answer_checkpoints_only_the_layers_that_do_not_fit(
    family, held, planned_for, checkpointed, monkeypatch
):
    model, calls, real = tiny_model(family, num_hidden_layers=4), [], decoder.checkpoint
    longest = make_groups(model)[2]
    groups = [TrainingGroup(longest.prompt, longest.answers[:1], (1.0,))]  # 31 tokens
    expected = plain_gradient(model, groups)
    monkeypatch.setattr(decoder, "checkpoint", lambda *given, **more: calls.append(1) or real(*given, **more))
    plan = Checkpointing(held_tokens=held, longest=planned_for)
    learner = Learner(model, make_settings(batch={"micro_tokens": 10}), torch.float32, print, checkpointing=plan)
    assert distance(gradient(learner, groups), expected) < 1e-4
    assert len(calls) == checkpointed


@pytest.mark.parametrize("rank", [None, 2])
def test_the_vision_half_of_a_multimodal_model_is_not_trained(rank):
    trained = make_learner(tiny_model("gemma3"), lora={"rank": rank}).masters
    assert {"language_model" in name for name in trained} == {True}


@pytest.mark.parametrize("settings", [{"loss": {"kl": 0.1}}, {"algorithm": "ppo"}, {"lora": {"rank": 2}}], ids=str)
def test_a_rehearsal_changes_nothing(settings):
    model, tuning = tiny_model("llama"), {"batch": {"micro_tokens": 40, "prompts": 2}, "optimizer": {"weight_decay": 1}}
    rehearsed, fresh = (make_learner(model, **settings, **tuning) for _ in range(2))
    fed = []
    rehearsed.model.model.embed_tokens.register_forward_hook(lambda _, given, __: fed.append(given[0].numel()))
    rehearsed.rehearse(prompt_tokens=10, answer_tokens=50)
    assert {40, 59} <= set(fed)
    for _ in range(2):
        assert rehearsed.update(make_groups(model)) == fresh.update(make_groups(model))
        rehearsed.rehearse(prompt_tokens=10, answer_tokens=50, optimizer=False)
    assert all(torch.equal(master, fresh.masters[name]) for name, master in rehearsed.masters.items())
