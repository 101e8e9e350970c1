"""What the orchestrator may expect of any engine. Each runs in its real process, and vLLM with a real server."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from nibble.api.prepare import prepare
from nibble.config.settings import Lora
from nibble.core.processes import ChildProcess
from nibble.trainer import messages as m
from nibble.trainer.learner.adapters import Adapter
from nibble.trainer.learner.ranks import Ranks
from nibble.trainer.orchestrator.worker_group import ENGINE_MODULES
from tests.tiny import END, OTHER_END, tiny_model, tiny_tokenizer
from tests.trainer.test_engine import plain_logprobs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TEMPERATURE, LIMIT, CLOSE = 1.3, 1500, 2e-3
PROBE = np.arange(5, 25, dtype=np.int32)
PROMPT = np.random.default_rng(0).integers(4, 1000, 300).astype(np.int32)  # several blocks of a prefix cache
SHAPE = {"vocab_size": 1000, "hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 2048}


def model(seed):
    return tiny_model("llama", seed, initializer_range=0.08, **SHAPE)


class Running:
    def __init__(self, folder, placement, **more):
        self.folder, self.version, self.model, self.groups = folder, 0, model(0), 0
        self.model.save_pretrained(folder / "model")
        tiny_tokenizer().save_pretrained(folder / "model")
        (folder / "logs").mkdir()
        job = prepare(
            {
                "model": folder / "model",
                "reward": lambda answer: 0,
                "dataset": ["a"],
                "gpus": min(1, torch.cuda.device_count()),
                "sampling": {"temperature": TEMPERATURE, "max_new_tokens": LIMIT},
                "cache": {"gigabytes": 0.5},
                "placement": {"transfer": "files", "precision": "fp32"} | placement,
            }
            | more
        )
        self.child = ChildProcess(f"{ENGINE_MODULES[job.plan.engine]}:main")
        gpus, stops = tuple(range(job.plan.gpus)), frozenset({END, OTHER_END})
        places = (job.settings, job.model, job.plan, "engine-0", 0, folder, folder, None, gpus)
        self.child.send(m.WorkerSetup(*places, stops, PROBE, len(PROMPT), None, None, cores=1, seat=0))
        self.finished = []
        self.first = self.hear(m.WeightsLoaded)

    def hear(self, kind):
        while True:
            message = self.child.connection.recv()
            assert not isinstance(message, m.Failed), (self.folder / "logs/engine-0.log").read_text()[-3000:]
            if isinstance(message, m.Generated):
                self.finished += message.answers
            if isinstance(message, kind):
                return message

    def ask(self, count, limit, seed=0):
        self.groups += 1
        seeds = tuple((seed, index) for index in range(count))
        self.child.send(m.Generate([m.GenerationRequest(self.groups, PROMPT, seeds, limit)]))
        return self.groups, count

    def collect(self, asked):
        group, count = asked
        while len(found := [answer for answer in self.finished if answer.request == group]) < count:
            self.hear(m.Generated)
        return sorted(found, key=lambda answer: answer.index)

    def load(self, folder):
        self.version += 1
        self.child.send(m.LoadWeights(self.version, folder))
        return self.hear(m.WeightsLoaded)

    def new_weights(self):
        self.model, folder = model(self.version + 1), self.folder / f"version-{self.version + 1}"
        folder.mkdir()
        save_file({name: p.detach() for name, p in self.model.named_parameters()}, folder / "model.safetensors")
        return folder


@pytest.fixture(scope="module", params=["torch", "vllm"])
def engine(request, tmp_path_factory):
    placement = {"vllm": request.getfixturevalue("vllm")} if request.param == "vllm" else {"engine": "torch"}
    running = Running(tmp_path_factory.mktemp("engine"), placement)
    yield running
    running.child.kill()


def assert_drawn_from(reference, answers):
    for answer in answers:
        np.testing.assert_allclose(
            answer.logprobs, plain_logprobs(reference, PROMPT, answer.tokens, TEMPERATURE), atol=CLOSE
        )


def test_it_starts_with_the_model_that_it_was_given(engine):
    assert engine.first.version == m.UNKNOWN  # until the learner has sent its own weights
    np.testing.assert_allclose(engine.first.probe, plain_logprobs(model(0), PROBE[:1], PROBE[1:]), atol=CLOSE)


def test_tokens_come_with_their_logprobs_and_end_at_any_stop_token_or_the_limit(engine):
    engine.load(engine.new_weights())  # in a run, no engine generates before it has been sent weights
    answers = engine.collect(engine.ask(32, 300))
    assert_drawn_from(engine.model, answers)
    assert {int(answer.tokens[-1]) for answer in answers if answer.complete} == {END, OTHER_END}
    assert {len(answer.tokens) for answer in answers if not answer.complete} == {300}
    assert not any(np.isin(answer.tokens[:-1], [END, OTHER_END]).any() for answer in answers)
    assert {(answer.error, *set(answer.versions.tolist())) for answer in answers} == {(None, engine.version)}


def test_an_answer_follows_from_its_seed(engine):
    first, again, other = ([a.tokens.tolist() for a in engine.collect(engine.ask(3, 12, s))] for s in (1, 1, 2))
    assert first == again
    assert len({tuple(tokens) for tokens in first + other}) == 6


@torch.no_grad()
def test_an_answer_spans_an_update_with_its_cache_kept(engine):
    old, folder, long = engine.model, engine.new_weights(), engine.ask(12, LIMIT)
    engine.collect(engine.ask(1, 8))
    engine.load(folder)
    spanning = [answer for answer in engine.collect(long) if len(set(answer.versions.tolist())) == 2]
    assert spanning
    for answer in spanning:
        cut = int((answer.versions < engine.version).sum())
        assert answer.versions[cut:].tolist() == [engine.version] * (len(answer.tokens) - cut)
        ids = torch.tensor([[*PROMPT, *answer.tokens[:-1]]])
        before = old(input_ids=ids[:, : len(PROMPT) + cut - 1], use_cache=True)
        after = engine.model(input_ids=ids[:, len(PROMPT) + cut - 1 :], cache=before.cache)
        logits = torch.cat([before.logits[0, len(PROMPT) - 1 :], after.logits[0]]) / TEMPERATURE
        expected = logits.log_softmax(-1)[range(len(logits)), answer.tokens.tolist()]
        np.testing.assert_allclose(answer.logprobs, expected, atol=CLOSE)


def test_after_an_update_it_agrees_with_a_fresh_model_on_a_prompt_that_it_has_cached(engine):
    engine.collect(engine.ask(2, 4))
    loaded = engine.load(engine.new_weights())
    np.testing.assert_allclose(loaded.probe, plain_logprobs(engine.model, PROBE[:1], PROBE[1:]), atol=CLOSE)
    assert_drawn_from(engine.model, engine.collect(engine.ask(3, 20)))


def test_an_abort_returns_unfinished_answers_and_the_engine_can_go_on(engine):
    group, count = engine.ask(12, LIMIT)
    engine.collect(engine.ask(1, 8))
    engine.child.send(m.Abort())
    aborted = engine.hear(m.Aborted).answers
    assert sorted(a.index for a in aborted + engine.finished if a.request == group) == list(range(count))
    assert {answer.error for answer in aborted} == {None}
    assert_drawn_from(engine.model, [max(aborted, key=lambda answer: len(answer.tokens))])
    assert engine.collect(engine.ask(1, 3))[0].length > 0


def test_on_vllm_a_new_adapter_matches_a_fresh_model_while_older_answers_keep_theirs(vllm, tmp_path):
    def adapted(seed):
        reference = model(0)
        adapter = Adapter(reference, Lora(rank=2), seed)
        with torch.no_grad():
            for weight in (p for name, p in reference.named_parameters() if "lora_B" in name):
                weight.normal_(0, 0.02)
        adapter.save(tmp_path / str(seed), Ranks(reference.device), merged=False)
        return reference

    engine = Running(tmp_path, {"vllm": vllm}, lora={"rank": 2})
    try:
        first, second = adapted(1), adapted(2)
        engine.load(tmp_path / "1")
        long = engine.ask(4, 200)
        engine.collect(engine.ask(1, 4))
        loaded = engine.load(tmp_path / "2")
        np.testing.assert_allclose(loaded.probe, plain_logprobs(second, PROBE[:1], PROBE[1:]), atol=CLOSE)
        assert_drawn_from(second, engine.collect(engine.ask(2, 20)))
        assert_drawn_from(first, older := engine.collect(long))
        assert {version for answer in older for version in answer.versions.tolist()} == {1}
    finally:
        engine.child.kill()
