"""Whole runs with failing graders, several environments, games and tools, on a tiny model."""

import os
import time
import zlib

import numpy as np
import pytest
import torch
import transformers

import nibble
from nibble.env import Sandbox
from nibble.env.chat.prompts import Prompts
from nibble.env.chat.tokenizer import Tokenizer
from nibble.env.datasets.loading import load_dataset
from nibble.env.tools import load_tools
from tests.core.ledger.samples import column, rows
from tests.tiny import END, save_tiny, teach

# Like Qwen3's and R1's, it drops what the model thought in earlier turns.
FORGETFUL = (
    "<s>{% for m in messages %}{% if m.role == 'assistant' %}={{ m.content.split(':')[-1] }}</s>"
    "{% else %}{{ m.content }}\n{% endif %}{% endfor %}{% if add_generation_prompt %}={% endif %}"
)


def test_a_run_with_a_fifth_of_each_kind_of_failure_finishes_with_none_in_a_baseline(arguments, family):
    endings = {
        "raise": ("grader_error", "infrastructure"),
        "nan": ("grader_error", "infrastructure"),
        "down": ("sandbox_error", "infrastructure"),
        "hang": ("timeout", "model"),
        "die": ("crashed", "model"),
    }

    def injected(answer):
        return answer not in ("", "xq zzv blorp") and zlib.crc32(answer.encode()) % 5 == 0

    def reward(answer, kind):
        if not injected(answer):
            return -1.0 - len(set(answer))
        if kind in ("raise", "down"):
            raise nibble.SandboxError("no image") if kind == "down" else KeyError("rubric")
        return float("nan") if kind == "nan" else time.sleep(600) if kind == "hang" else os.abort()

    envs = {kind: {"dataset": [{"prompt": f"{n}?", "kind": kind} for n in range(9)]} for kind in endings}
    changes = {"reward": reward, "dataset": None, "envs": envs, "grading": {"timeout": 1}}
    changes |= {"placement": {"precision": "fp32"}}  # so that every CPU draws the same answers
    changes |= {"batch": {"prompts": 5, "answers_per_prompt": 8}, "schedule": {"updates": 3, "max_staleness": 0}}
    run = nibble.train(**arguments | changes).wait()
    table = run.sql("from rollouts")
    hit = table[table.completion.map(injected)]
    assert set(zip(hit.env, hit.outcome, hit.fault, strict=True)) == {(k, *e) for k, e in endings.items()}
    assert set(table.drop(hit.index).outcome) == {"completed", "truncated"}
    assert list(table.trained) == list(table.reward.notna()) == list(table.fault != "infrastructure")
    for _, group in table[table.trained].groupby("group_id"):
        assert set(group[group.outcome.isin(["timeout", "crashed"])].reward) <= {group.reward.min()}
        expected = (group.reward - group.reward.mean()) / (group.reward.std(ddof=0) or 1)
        np.testing.assert_allclose(group.advantage, expected, atol=1e-6)
    assert (run.status, run.verify().ok, family()) == ("finished", True, [])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """One run of three environments, on a model that has been taught to take turns."""

    class Game:
        def reset(self, prompt):
            self.turns = 0
            return f"{prompt} {os.urandom(1)[0]}"

        def step(self, answer):
            self.turns += 1
            return f"turn {self.turns}", len(set(answer)) / 8, self.turns == 3

    folder = tmp_path_factory.mktemp("mixed")
    model = save_tiny(folder / "model", template=FORGETFUL)
    teach(
        model, [f"<s>go {n}\n=" + "".join(f"{a}:{n % 7}</s>turn {n % 3}\n=" for a in "abc") for n in range(0, 256, 9)]
    )
    envs = {
        "game": {"dataset": ["go"], "env": Game, "weight": 2},
        "plain": {"dataset": ["go 1"], "reward": lambda answer: len(set(answer))},
        "ranked": {"dataset": ["go 2"], "reward": lambda answers: list(range(len(answers)))},
    }
    run = nibble.train(
        model,
        envs=envs,
        gpus=0,
        out=folder / "run",
        sampling={"max_new_tokens": 10, "top_p": 0.999},
        batch={"prompts": 4, "answers_per_prompt": 4},
        schedule={"updates": 3, "max_staleness": 0},
        placement={"precision": "fp32"},
        eval={"dataset": {"game": ["go"], "plain": ["go 3"]}, "samples": 2},
    )
    return run.wait(), model


def test_environments_are_interleaved_by_weight_with_figures_of_their_own(mixed):
    run, _ = mixed
    counts = "select distinct env, count(*) from rollouts group by env, step order by 1"
    assert rows(run.path, counts) == [("game", 8), ("plain", 4), ("ranked", 4)]
    assert column(run.path, 'select "reward/ranked" from steps') == [1.5] * 3
    assert rows(run.path, 'select samples, "samples/game", "samples/plain" from evals') == [(4, 2, 2)] * 2
    assert column(run.path, "select distinct env from canaries order by 1") == ["plain", "ranked"]


def test_with_a_game_the_count_of_prompts_in_training_is_unknown_and_not_zero(mixed):
    run, _ = mixed
    assert [run.evaluation(step).in_training for step in (0, 3)] == [None, None]


def test_each_token_of_a_conversation_is_trained_in_the_context_that_it_was_sampled_in(mixed):
    run, folder = mixed
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    query = """select prompt ->> '$[0].content', token_ids, token_logprobs, token_versions, completion_tokens
               from rollouts where step = 1 and turns = 3"""
    conversations = rows(run.path, query)
    assert len(conversations) >= 4
    for prompt, ids, sampled, versions, count in conversations:
        own = np.array(versions) >= 0
        assert tokenizer.decode(np.array(ids)[~own]) == "turn 1\n=turn 2\n="
        assert (count, ids.count(END) >= 2) == (own.sum(), True)
        start = tokenizer.encode(f"<s>{prompt}\n=", add_special_tokens=False)
        logits = model(torch.tensor([start + ids])).logits[0, -len(ids) - 1 : -1].detach()
        np.testing.assert_allclose(logits.log_softmax(-1)[range(len(ids)), ids][own], np.array(sampled)[own], atol=0.01)
    # The learner agrees with the engine on those tokens, and counts no others.
    assert max(column(run.path, "select logprob_drift from steps")) < 1e-4
    own_tokens = "select sum(completion_tokens) from rollouts where advantage != 0 group by step order by step"
    assert column(run.path, "select backward_tokens from steps") == column(run.path, own_tokens)


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def test_a_model_calls_tools_until_it_answers_or_runs_out_of_turns(arguments, tmp_path):
    def fetch():
        raise ConnectionRefusedError("no server")

    def call(body):
        return f"<tool_call>{body}</tool_call></s>"

    good, down = call('{"name": "add", "arguments": {"a": 1, "b": 2}}'), call('{"name": "fetch"}')
    folder = save_tiny(tmp_path / "agent", template=FORGETFUL, spell=[good, down, call("oops")])
    tokenizer, schemas = Tokenizer(str(folder)), [tool.schema for tool in load_tools([add, fetch])]

    def told(text):
        return tokenizer.chat.render_reply([{"role": "tool", "content": text}]).removeprefix("</s>")

    problem = "Error: that is not a tool call; write it in the format that you were shown"
    lessons = {"aaaaaaaa": good + told("3") + "3</s>", "bbbbbbbb": down, "cccccccc": (call("oops") + told(problem)) * 2}
    teach(
        folder,
        [tokenizer.chat.render_prompt([{"role": "user", "content": p}], schemas) + rest for p, rest in lessons.items()],
    )
    changes = {"model": folder, "tools": [add, fetch], "dataset": list(lessons), "turns": {"limit": 2}}
    changes |= {"placement": {"precision": "fp32"}}
    changes |= {"reward": lambda answer, messages: answer == messages[-2]["content"], "schedule": {"updates": 1}}
    run = nibble.train(**arguments | changes | {"sampling": {"max_new_tokens": 8, "temperature": 0.05}}).wait()
    query = "select distinct prompt[1], outcome, reward, turns, tool_calls, bad_tool_calls from rollouts order by 1"
    assert rows(run.path, query) == [
        ("a", "completed", 1, 2, 1, 0),
        ("b", "sandbox_error", None, 1, 1, 0),
        ("c", "truncated", 0, 2, 1, 1),
    ]


def test_the_prompt_limit_counts_the_template_and_the_tools(tiny):
    tokenizer, schemas = Tokenizer(str(tiny)), [tool.schema for tool in load_tools([add])]
    added = len(tokenizer.encode("x", "", schemas)) - 1
    dataset = load_dataset(["x" * length for length in (20, 34, 35, 60)])
    kept = Prompts(tokenizer, None, dataset, schemas, added + 34)
    assert ([len(prompt.tokens) - added for prompt in kept], added > 100) == ([20, 34], True)
    assert kept.warning == f"2 of 4 prompts are over {added + 34} tokens and are left out (row 3, row 4)"


def test_a_sandbox_that_lacks_a_declared_package_is_refused_before_launch(arguments):
    sandbox = Sandbox(packages=["no_such_package"], isolation="none")
    with pytest.raises(nibble.ConfigError, match="reward: the sandbox cannot import no_such_package"):
        nibble.train(**arguments | {"reward": lambda answer: sandbox.run(answer).ok})
    assert not arguments["out"].exists()
