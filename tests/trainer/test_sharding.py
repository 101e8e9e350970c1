"""Two FSDP2 ranks over gloo, in real processes, against one process."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nibble.core.processes import ChildProcess
from nibble.trainer.learner.minibatches import FILLER, assign_to_ranks
from nibble.trainer.learner.ranks import Ranks
from nibble.trainer.learner.scoring import Example
from nibble.trainer.learner.update import Learner
from nibble.trainer.messages import Answer
from tests.tiny import tiny_model
from tests.trainer.test_learner import distance, make_groups, make_settings

CASES = {
    "grpo": {},
    "grpo in one micro-batch": {"batch": {"micro_tokens": 1000}},
    "one answer, so a rank is idle": {"only": 1},
    "recomputed activations": {"batch": {"micro_tokens": 8}},
    "kl and two gradient steps": {"loss": {"kl": 0.1}, "batch": {"micro_tokens": 25, "minibatches": 2}},
    "ppo": {"algorithm": "ppo"},
    "lora": {"lora": {"rank": 2}, "loss": {"kl": 0.1}},
    "ppo with lora": {"algorithm": "ppo", "lora": {"rank": 2}, "family": "qwen2"},
    "the slow path": {"family": "gpt2"},
    "two whole copies": {"shards": 1},
    "bf16": {"dtype": torch.bfloat16},
}


def train(case, ranks, folder, resume=None):
    """Two updates, so that the second has a critic and an adapter that are not zero."""
    case = {"batch": {"micro_tokens": 25}} | case
    family, dtype, only = case.pop("family", "llama"), case.pop("dtype", torch.float32), case.pop("only", 0)
    case.pop("shards", None)
    model = tiny_model(family)
    groups = make_groups(model)
    # The orchestrator has left failed rollouts out already, so groups are uneven. One answer here needs no pass.
    groups[0] = replace(groups[0], advantages=(0.0, *groups[0].advantages[1:]))
    if only:
        groups = [replace(groups[1], answers=groups[1].answers[:1], advantages=(1.0,))]
    start = model if ranks.leader else tiny_model(family, seed=7)  # only the leader's weights may count
    learner = Learner(copy.deepcopy(start), make_settings(**case), dtype, lambda notice: None, ranks)
    if resume:
        learner.restore(resume / "state", lambda: type(model).from_pretrained(resume))
    for _ in range(1 if resume else 2):
        metrics = learner.update(groups if ranks.leader else [])
    gradients = [ranks.whole(p.grad).flatten() for part in learner._parts.values() for p in part.masters.values()]
    learner.save(folder)
    learner.save_state(folder / "state")
    weights = torch.cat([weight.flatten().float() for _, weight in learner.weights()])
    probe = learner.probe(np.arange(5, 15, dtype=np.int32))
    return torch.cat(gradients).cpu().numpy(), weights.cpu().numpy(), metrics, learner.advantages, probe


def serve(connection):
    from nibble.trainer.learner.sharding import ShardedRanks, join_process_group

    torch.set_num_threads(1)
    file, rank, kind = connection.recv()
    device = torch.device(kind, rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    join_process_group(file, rank, 2, device)
    while True:
        case, *rest = connection.recv()
        connection.send(train(case, ShardedRanks(device, case.get("shards", 2)), *rest))


two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=two_gpus)])
def on_two(request, tmp_path_factory):
    children = [ChildProcess("tests.trainer.test_sharding:serve") for _ in range(2)]
    file = tmp_path_factory.mktemp("ranks") / "meeting"
    for rank, child in enumerate(children):
        child.send((file, rank, request.param))

    def run(*arguments):
        for child in children:
            child.send(arguments)
        return [child.connection.recv() for child in children][0]  # noqa: RUF015 - both must be read

    yield run
    for child in children:
        child.kill()


def on_one(case, *rest):
    return train(case, Ranks(torch.device("cpu")), *rest)


def apart(ours, theirs):
    return distance(torch.from_numpy(ours), torch.from_numpy(theirs))


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_gradient_of_one_process(name, on_two, tmp_path):
    two, one = on_two(CASES[name], tmp_path / "two"), on_one(CASES[name], tmp_path / "one")
    tolerance = 0.05 if name == "bf16" else 1e-3
    assert np.abs(one[0]).max() > 1e-3
    assert apart(two[0], one[0]) < tolerance
    assert apart(two[1], one[1]) < tolerance
    assert two[2] == pytest.approx(one[2], rel=tolerance, abs=tolerance)
    assert two[3] == pytest.approx(one[3], abs=tolerance)
    np.testing.assert_allclose(two[4], one[4], atol=10 * tolerance)


@pytest.mark.parametrize("name", ["grpo", "ppo with lora"])
def test_a_checkpoint_resumes_on_another_number_of_ranks(name, on_two, tmp_path):
    case = CASES[name]
    saved = on_one(case, tmp_path / "one")[1]
    on_two(case, tmp_path / "two")
    step = on_one(case, tmp_path / "a", tmp_path / "one")[1] - saved
    assert apart(on_two(case, tmp_path / "b", tmp_path / "one")[1] - saved, step) < 0.02
    assert apart(on_one(case, tmp_path / "c", tmp_path / "two")[1] - saved, step) < 0.02


def items_of(lengths):
    def answer(length):
        return Answer(0, 0, np.ones(length, np.int32), np.zeros(length), np.zeros(length), True)

    return [Example(np.full(3, n // 4), answer(length), 1.0, 1.0) for n, length in enumerate(lengths)]


@given(st.lists(st.integers(1, 200), min_size=1, max_size=40), st.integers(2, 9), st.integers(1, 600))
@settings(derandomize=True, max_examples=100, deadline=None)
def test_every_answer_is_dealt_once_and_every_rank_makes_as_many_passes(lengths, ranks, budget):
    items = items_of(lengths)
    hands = assign_to_ranks(items, ranks, budget, share_prompts=True)
    dealt = [item for hand in hands for batch in hand for item in batch]
    assert sorted(map(id, items)) == sorted(id(item) for item in dealt if item is not FILLER)
    assert len({len(hand) for hand in hands}) == 1
    assert FILLER not in dealt or all(len(batch) == 1 for hand in hands for batch in hand)


def test_ranks_are_balanced_by_tokens_and_not_by_answers():
    lengths = np.random.default_rng(0).geometric(1 / 500, 512).clip(max=4000)
    hands = assign_to_ranks(items_of(lengths), 8, 8192, share_prompts=True)
    loads = [sum(len(item.answer.tokens) for batch in hand for item in batch) for hand in hands]
    assert max(loads) < 1.1 * np.mean(loads)
