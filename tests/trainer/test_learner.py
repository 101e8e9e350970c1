import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from nibble.config.settings import Loss, Settings
from nibble.trainer.learner.loss import policy_loss, token_weights
from nibble.trainer.learner.scoring import Example, micro_batches, score
from nibble.trainer.learner.update import Learner
from nibble.trainer.messages import Answer, TrainingGroup
from nibble.trainer.models import logprobs, packing
from tests.tiny import FAST, VOCABULARY, tiny_model
from tests.trainer.test_engine import generate, make_engine, plain_logprobs, request

LENGTHS = [(7, [1, 9, 4]), (1, [6, 6]), (12, [20, 2, 11, 5])]


def make_settings(algorithm="grpo", **sections):
    values = {
        "sampling": {"max_new_tokens": 20, "temperature": 0.8},
        "batch": {"micro_tokens": 1000},
        "optimizer": {"lr": 1e-3, "max_grad_norm": 1e9},
        "critic": {"lr": 1e-3},
    }
    return Settings(
        algorithm=algorithm, **{name: values.get(name, {}) | sections.get(name, {}) for name in {*values, *sections}}
    )


def make_learner(model, dtype=torch.float32, notices=None, **sections):
    settings = make_settings(**sections)
    return Learner(copy.deepcopy(model), settings, dtype, (notices if notices is not None else []).append)


def make_groups(model):
    """Answers whose sampling log-probabilities are off by enough to reach the importance weight's cap."""
    random, groups = np.random.default_rng(0), []
    for group, (prompt_length, lengths) in enumerate(LENGTHS):
        prompt, answers = random.integers(0, len(VOCABULARY), prompt_length).astype(np.int32), []
        for index, length in enumerate(lengths):
            tokens = random.integers(0, len(VOCABULARY), length).astype(np.int32)
            sampled = plain_logprobs(model, prompt, tokens, 0.8) + random.normal(0, 0.7, length).astype(np.float32)
            answers.append(Answer(group, index, tokens, sampled, np.zeros(length, np.int32), complete=True))
        groups.append(TrainingGroup(prompt, tuple(answers), tuple(random.normal(size=len(lengths)))))
    return groups


def plain_gradient(model, groups):
    """The decoupled objective's gradient, one answer at a time through transformers."""
    model = copy.deepcopy(model)
    count = sum(len(group.answers) for group in groups)
    for group in groups:
        for answer, advantage in zip(group.answers, group.advantages, strict=True):
            ids = torch.tensor([[*group.prompt, *answer.tokens]], device=model.device)
            logits = model(input_ids=ids).logits[0, len(group.prompt) - 1 : -1] / 0.8
            chosen = logits.log_softmax(-1).gather(1, ids[0, len(group.prompt) :, None])[:, 0]
            weight = (chosen.detach() - torch.tensor(answer.logprobs, device=model.device)).exp().clamp(max=2)
            (-(weight * advantage * chosen).mean() / count).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def gradient(learner, groups):
    learner.update(groups)
    return torch.cat([master.grad.flatten() for master in learner.masters.values()])


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("family", [*FAST, "gpt2"])
@pytest.mark.parametrize(("micro_tokens", "share"), [(1000, True), (30, True), (1, True), (1000, False)])
def test_gradient_matches_transformers_however_it_is_packed(family, micro_tokens, share, device):
    model = tiny_model(family).to(device)
    groups = make_groups(model)
    learner = make_learner(model, batch={"micro_tokens": micro_tokens}, cache={"share_prompts": share})
    assert distance(gradient(learner, groups), plain_gradient(model, groups)) < 1e-4


@pytest.mark.parametrize("family", FAST)
def test_gradient_matches_on_the_paths_that_long_answers_take(family, device, monkeypatch):
    monkeypatch.setattr(packing, "_LARGEST_MASK", 0)
    monkeypatch.setitem(logprobs.LOGITS_AT_ONCE, device.type == "cuda", 7 * len(VOCABULARY))
    monkeypatch.setattr(logprobs, "_CPU_SLICE", 3 * len(VOCABULARY))
    model = tiny_model(family).to(device)
    groups = make_groups(model)
    assert distance(gradient(make_learner(model), groups), plain_gradient(model, groups)) < 1e-4


@pytest.mark.parametrize("family", FAST)
def test_bf16_gradient_stays_near_fp32(family, device):
    model = tiny_model(family).to(device)
    groups = make_groups(model)
    assert distance(gradient(make_learner(model, torch.bfloat16), groups), plain_gradient(model, groups)) < 0.06


def test_a_tied_group_costs_no_pass_but_counts_in_the_denominator():
    model = tiny_model("llama")
    groups = make_groups(model)
    groups[2] = replace(groups[2], advantages=(0.0,) * 4)
    assert distance(gradient(make_learner(model), groups), plain_gradient(model, groups)) < 1e-4
    assert make_learner(model).update(groups)["backward_tokens"] == 1 + 9 + 4 + 6 + 6


def test_an_update_of_tied_groups_changes_nothing():
    model = tiny_model("llama")
    learner = make_learner(model)
    learner.update(make_groups(model))
    before = copy.deepcopy(learner.masters)
    metrics = learner.update([replace(e, advantages=(0.0,) * len(e.answers)) for e in make_groups(model)])
    assert metrics["loss"] == 0
    assert all(torch.equal(before[name], master) for name, master in learner.masters.items())


def test_steps_match_adamw_on_plain_transformers():
    model = tiny_model("qwen2")
    learner = make_learner(model, optimizer={"weight_decay": 0.1, "max_grad_norm": 0.5})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    for _ in range(3):
        groups = make_groups(model)
        learner.update(groups)
        pieces = plain_gradient(model, groups).split([p.numel() for p in model.parameters()])
        for parameter, piece in zip(model.parameters(), pieces, strict=True):
            parameter.grad = piece.view_as(parameter)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    ours, theirs = (torch.nn.utils.parameters_to_vector(p) for p in (learner.masters.values(), model.parameters()))
    assert distance(ours - start, theirs - start) < 0.01


def test_steps_too_small_for_bf16_add_up_and_reach_the_checkpoint(tmp_path):
    model = tiny_model("llama").bfloat16().float()
    learner = make_learner(model, torch.bfloat16, optimizer={"lr": 1e-6})
    for _ in range(3):
        learner.update(make_groups(model))
    learner.save(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    moved = (saved.model.norm.weight - model.model.norm.weight).abs()
    assert moved.median().item() == pytest.approx(3e-6, rel=0.1)
    assert torch.equal(learner.model.model.norm.weight, model.model.norm.weight.bfloat16())
    assert saved.lm_head.weight is saved.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_with_top_p_the_learner_scores_over_the_tokens_that_the_engine_kept(family, device):
    model, asked = tiny_model(family).to(device), request(0, 6)
    answers = generate(make_engine(model, temperature=0.7, top_p=0.75), [asked])
    scored = score(
        make_learner(model).model,
        [Example(asked.prompt, answer, 1.0, 1.0) for answer in answers],
        temperature=0.7,
    )
    np.testing.assert_allclose(scored.detach().cpu(), np.concatenate([a.logprobs for a in answers]), atol=1e-4)
    assert (answers[0].logprobs > plain_logprobs(model, asked.prompt, answers[0].tokens, 0.7)).all()


def test_the_heads_gradient_respects_temperature_and_kept_tokens():
    torch.manual_seed(0)
    hidden, head = torch.randn(2, 5, requires_grad=True), torch.randn(4, 5, requires_grad=True)
    kept = [np.int32([2, 0]), np.int32([1, 2, 3])]
    ours = logprobs.head_logprobs(hidden, head, torch.tensor([2, 1]), 0.5, kept)
    theirs = torch.stack([(head[ids] @ row / 0.5).log_softmax(0)[0] for row, ids in zip(hidden, kept, strict=True)])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(x @ torch.tensor([1.0, -2.0]), [hidden, head]) for x in (ours, theirs))
    )


def test_temperature_scales_the_logprob():
    value = logprobs.head_logprobs(torch.tensor([[2.0, 0.0]]), torch.eye(2), torch.tensor([0]), 0.5, None)
    assert value.item() == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("micro_tokens", [1000, 1])
def test_token_level_loss_of_a_short_good_and_a_long_bad_answer(micro_tokens):
    model, prompt = tiny_model("llama"), np.int32([5, 6])
    answers = tuple(
        Answer(0, index, tokens, plain_logprobs(model, prompt, tokens, 0.8), np.zeros_like(tokens), complete=True)
        for index, tokens in enumerate([np.int32([7] * 2), np.int32([8] * 6)])
    )
    learner = make_learner(model, loss={"normalize": "token"}, batch={"micro_tokens": micro_tokens})
    assert learner.update([TrainingGroup(prompt, answers, (1.0, -1.0))])["loss"] == pytest.approx(0.5, abs=1e-5)


def test_each_normalisation_weighs_tokens_as_its_paper_does():
    assert token_weights([2, 6], "sequence", 10) == [1 / 4, 1 / 12]
    assert token_weights([2, 6], "token", 10) == [1 / 8, 1 / 8]
    assert token_weights([2, 6], "constant", 10) == [1 / 20, 1 / 20]


@pytest.mark.parametrize(
    ("now", "proximal", "sampled", "advantage", "loss", "slope"),
    [
        (0.3, 0.3, 0.2, 1.0, -1.5, -1.5),  # stale: weighted by 0.3 / 0.2, and not clipped
        (0.6, 0.6, 0.1, 1.0, -2.0, -2.0),  # the weight of 6 is capped
        (0.6, 0.4, 0.4, 1.0, -1.2, 0.0),  # the ratio of 1.5 is clipped
        (0.6, 0.4, 0.4, -1.0, 1.5, 1.5),  # but not where it hurts
        (0.2, 0.4, 0.8, -1.0, 0.4, 0.0),  # clipped at 0.8, weighted by 0.5
    ],
)
def test_the_decoupled_loss_by_hand(now, proximal, sampled, advantage, loss, slope):
    chosen = torch.tensor([now]).log().requires_grad_()
    value, _ = policy_loss(
        logprobs=chosen,
        proximal=torch.tensor([proximal]).log(),
        sampled=torch.tensor([sampled]).log(),
        reference=None,
        advantages=torch.tensor([advantage]),
        weights=torch.ones(1),
        settings=Loss(),
        lengths=[1],
    )
    value.backward()
    assert (value.item(), chosen.grad.item()) == pytest.approx((loss, slope))


def test_kl_is_measured_from_the_starting_model_and_trains_tied_groups():
    model = tiny_model("llama")
    learner, groups = make_learner(model, loss={"kl": 0.5, "normalize": "token"}), make_groups(model)
    assert learner.update(groups)["kl"] == pytest.approx(0, abs=1e-6)
    trained = copy.deepcopy(model)
    trained.load_state_dict(learner.model.state_dict())
    gaps = np.concatenate(
        [
            plain_logprobs(model, e.prompt, a.tokens, 0.8) - plain_logprobs(trained, e.prompt, a.tokens, 0.8)
            for e in groups
            for a in e.answers
        ]
    )
    metrics = learner.update([replace(e, advantages=(0.0,) * len(e.answers)) for e in groups])
    assert metrics["loss"] == pytest.approx(0.5 * (np.exp(gaps) - gaps - 1).mean(), rel=1e-3)
    assert metrics["grad_norm"] > 0


def test_later_minibatches_are_clipped_around_the_policy_at_the_start_of_the_update():
    model = tiny_model("llama")
    group = make_groups(model)[2]
    twice = [group, replace(group, answers=tuple(replace(a, request=9) for a in group.answers))]
    assert make_learner(model, optimizer={"lr": 0.02}).update(twice)["clip_fraction"] == 0
    assert make_learner(model, optimizer={"lr": 0.02}, batch={"minibatches": 2}).update(twice)["clip_fraction"] > 0.2


def test_a_gradient_that_is_not_finite_is_reported_and_not_applied():
    model, notices = tiny_model("llama"), []
    learner, groups = make_learner(model, notices=notices), make_groups(model)
    learner.update([replace(groups[1], advantages=(math.inf, 1.0))])
    assert ("skipped" in notices[0].message, learner.skipped) == (True, {0})
    assert distance(gradient(learner, groups), plain_gradient(model, groups)) < 1e-4


def test_micro_batches_keep_to_the_budget_and_keep_groups_whole_where_they_fit():
    items = [Example(e.prompt, a, 1.0, 1.0) for e in make_groups(tiny_model("llama")) for a in e.answers]
    batches = [[(i.answer.request, i.answer.index) for i in batch] for batch in micro_batches(items, 30, True)]
    assert batches == [[(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)], [(2, 0)], [(2, 1), (2, 2), (2, 3)]]
