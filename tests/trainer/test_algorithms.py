"""The learner beyond GRPO: other objectives, the critic, LoRA, schedules, saved state, and running out of memory."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from nibble.config.settings import Loss, Optimizer
from nibble.trainer.learner import scoring
from nibble.trainer.learner.loss import policy_loss
from nibble.trainer.learner.trainable import lr_factor
from tests.tiny import save_tiny, tiny_model
from tests.trainer.test_engine import drain, generate, make_engine, plain_logprobs, request
from tests.trainer.test_learner import distance, gradient, make_groups, make_learner, plain_gradient


def by_hand(ratios, advantages, lengths, **settings):
    logprobs, proximal = ((torch.tensor(ratios) / 10).log().requires_grad_(), torch.full([len(ratios)], 0.1).log())
    loss, _ = policy_loss(
        logprobs=logprobs,
        proximal=proximal,
        sampled=proximal,
        reference=None,
        advantages=torch.tensor(advantages),
        weights=torch.tensor([1 / (n * len(lengths)) for n in lengths for _ in range(n)]),
        settings=Loss(**settings),
        lengths=lengths,
    )
    loss.backward()
    return [loss.item(), *logprobs.grad.tolist()]


def test_gspo_clips_each_answers_geometric_mean():
    # The first answer's ratios have the mean 1.1, though one alone would be clipped. The second's is 1.5.
    found = by_hand([2.42, 0.5, 1.5], [1.0, 1.0, 1.0], [2, 1], objective="sequence_clip")
    assert found == pytest.approx([-(1.1 + 1.2) / 2, -1.1 / 4, -1.1 / 4, 0])


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    found = by_hand([8.0, 0.5], [1.0, -2.0], [1, 1], objective="clipped_weight", clip_high=4.0)
    assert found == pytest.approx([-(5 * math.log(0.8) - math.log(0.05)) / 2, -2.5, 0.5])


def test_dapo_clips_higher_above_than_below():
    assert by_hand([1.25, 0.75], [1.0, -1.0], [1, 1], clip_high=0.28) == pytest.approx([-0.225, -0.625, 0])


def test_an_objective_of_the_users_gets_its_arguments_by_name():
    def reinforce(advantages, logprobs):
        return -advantages * logprobs

    assert by_hand([5.0], [2.0], [1], objective=reinforce) == pytest.approx([-2 * math.log(0.5), -2])
    with pytest.raises(Exception, match="a loss for each token"):
        by_hand([5.0], [2.0], [1], objective=lambda logprobs: logprobs.sum())


def test_schedules_warm_up_and_decay():
    def factors(**settings):
        return [lr_factor(Optimizer(**settings), update, 5) for update in range(1, 6)]

    assert factors(schedule="linear", warmup=1) == [0.5, 1, 0.75, 0.5, 0.25]
    assert factors(schedule="cosine", warmup=1) == pytest.approx([0.5, 1, 0.85355, 0.5, 0.14645], abs=1e-5)


def test_the_entropy_bonus_raises_the_entropy_of_a_policy_whose_groups_all_tie():
    model, asked = tiny_model("llama"), request(0, 5, size=32)
    learner = make_learner(model, loss={"entropy": 1.0}, optimizer={"lr": 0.01})

    def sample():
        answers = generate(make_engine(learner.model, max_new_tokens=8, temperature=0.8, stop=()), [asked])
        return replace(make_groups(model)[0], prompt=asked.prompt, answers=answers, advantages=(0.0,) * 32)

    before = -np.mean([answer.logprobs for answer in sample().answers])
    for _ in range(8):
        learner.update([sample()])
    assert -np.mean([answer.logprobs for answer in sample().answers]) > before + 0.2


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ppo_starts_from_the_mean_reward_and_its_critic_learns_the_rest(family):
    model = tiny_model(family)
    groups = make_groups(model)
    mean = np.mean([reward for group in groups for reward in group.advantages])
    centered = [replace(e, advantages=tuple(np.array(e.advantages) - mean)) for e in groups]
    learner = make_learner(model, algorithm="ppo", critic={"lr": 0.01}, batch={"micro_tokens": 25})
    assert distance(gradient(learner, groups), plain_gradient(model, centered)) < 1e-4
    assert list(learner.advantages.values()) == pytest.approx([a for e in centered for a in e.advantages], abs=1e-5)
    losses = [learner.update(groups)["value_loss"] for _ in range(25)]
    assert losses[-1] < losses[0] / 3


def test_an_untrained_critic_with_the_group_baseline_gives_leave_one_out_advantages():
    model = tiny_model("llama")
    first, second, _ = make_groups(model)
    groups = [
        replace(first, advantages=(1.0, 0.0, 0.5)),
        replace(second, answers=second.answers[:1], advantages=(2.5,)),
    ]
    learner = make_learner(model, algorithm="ppo", critic={"baseline": "group"})
    learner.update(groups)
    assert list(learner.advantages.values()) == pytest.approx([0.75, -0.75, 0.0, 2.5 - 1.0], abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral"])
def test_rank_one_lora_trains_an_adapter_that_engine_export_and_peft_agree_on(family, tmp_path):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", family))
    groups, probe = make_groups(model), np.int32([5, 9, 12, 7, 30])
    learner = make_learner(model, lora={"rank": 1}, loss={"kl": 0.1})
    assert all(".lora_" in name for name in learner.masters)
    kls = [learner.update(groups)["kl"] for _ in range(3)]
    assert (kls[0], kls[2] > 1e-4, learner._reference) == (pytest.approx(0, abs=1e-6), True, None)
    learner.save(tmp_path / "out", last=True)
    engine = make_engine(model)
    engine.load(dict(learner.weights()), 1)
    expected = learner.probe(probe)
    assert np.abs(expected - plain_logprobs(model, probe[:1], probe[1:])).max() > 0.01
    np.testing.assert_allclose(engine.probe(probe), expected, atol=1e-4)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged")
    for loaded in (merged, peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "out")):
        np.testing.assert_allclose(plain_logprobs(loaded, probe[:1], probe[1:]), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_lora_finds_its_target_layers_in_a_model_whose_parameters_are_frozen(family):
    """Several adapters share one base model, which is frozen before any of them is added."""
    learner = make_learner(tiny_model(family).requires_grad_(False), lora={"rank": 2, "targets": ["q_proj"]})
    expected = [f"{layer}.self_attn.q_proj.lora_{factor}.default.weight" for layer in (0, 1) for factor in "AB"]
    assert [name.partition(".layers.")[2] for name in learner.masters] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "settings", [{"loss": {"kl": 0.1}}, {"algorithm": "ppo"}, {"algorithm": "ppo", "lora": {"rank": 2}}]
)
def test_a_restored_learner_goes_on_exactly_as_the_first(settings, dtype, tmp_path):
    model = tiny_model("llama")
    groups = make_groups(model)
    first, second = (make_learner(model, dtype, **settings) for _ in range(2))
    first.update(groups)
    first.save(tmp_path)
    first.save_state(tmp_path / "state")
    second.restore(tmp_path / "state", lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert first.update(groups) == second.update(groups)
    assert all(torch.equal(master, second.masters[name]) for name, master in first.masters.items())
    assert second.model.lm_head.weight is second.model.model.embed_tokens.weight


@pytest.mark.parametrize("rows", [2, 0])
def test_out_of_memory_is_survived_with_the_same_gradient_by_policy_reference_and_critic(rows, monkeypatch):
    """With 0, even one answer fits only under activation checkpointing."""
    model, notices, real = tiny_model("llama"), [], scoring.hidden_states
    settings = {"algorithm": "ppo", "loss": {"kl": 0.1}, "batch": {"minibatches": 2}}
    expected = gradient(make_learner(model, **settings), make_groups(model))

    def cramped(model, tokens, positions, *more):
        recompute = all(getattr(layer.forward, "func", None) is checkpoint for layer in model.model.layers)
        answers = (positions.diff() != 1).sum() + 1
        if answers > max(rows, 1) or (not rows and torch.is_grad_enabled() and not recompute):
            raise torch.OutOfMemoryError("injected")
        return real(model, tokens, positions, *more)

    monkeypatch.setattr(scoring, "hidden_states", cramped)
    assert distance(gradient(make_learner(model, notices=notices, **settings), make_groups(model)), expected) < 1e-3
    assert {notice.kind for notice in notices} == {"out_of_memory"}
    assert rows or "activation checkpointing" in notices[-1].message


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_engine_that_ran_out_of_memory_gives_the_same_answers_in_smaller_batches(family):
    model, requests = tiny_model(family), [request(0, 5, size=4), request(1, 40, size=4)]
    engine = make_engine(model, max_new_tokens=12, stop=())
    for each in requests:
        engine.add(each)
    for _ in range(5):
        engine.step()
    assert engine.shrink() == 4
    found = {(answer.request, answer.index): answer.tokens.tolist() for answer in drain(engine)}
    expected = generate(make_engine(model, max_new_tokens=12, stop=()), requests)
    assert found == {(answer.request, answer.index): answer.tokens.tolist() for answer in expected}
