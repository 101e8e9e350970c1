"""No setting is ignored: changing each one changes something that a user can see in a whole run."""

import asyncio
import contextlib
import os
import time
from functools import cache

import pytest

import nibble
from nibble.config.validation import fields
from nibble.core.ledger import disk
from tests.core.ledger.samples import rows


def weights(run):
    return disk.digest(next(run.checkpoint.glob("*.safetensors")))


def query(text):
    return lambda run: rows(run.path, text)


def checkpoints(run):
    return sorted(path.name for path in run.checkpoint.parent.iterdir())


def figure(name):
    return query(f"select max(parts['{name}']) from rollouts")


class Echo:
    def reset(self):
        return None

    def step(self, answer):
        time.sleep(0.01)
        return "again", len(set(answer)), False


def varied(answer, waiting=[]):  # noqa: B006 - one list for each grader process
    async def score():
        waiting.append(answer)
        await asyncio.sleep(0.02)
        together = len(waiting)
        waiting.remove(answer)
        return {"reward": sum(map(str.isdigit, answer)) / 2, "overlapped": together > 1, "pid": os.getpid()}

    return score()


def sometimes_failing(answer):
    return None if len(set(answer)) % 3 == 0 else len(set(answer))


# What a run needs for a setting to have any say.
CONTEXTS = {
    "plain": {"eval.dataset": ["1?", "2?"], "schedule.checkpoint_every": 1, "batch.minibatches": 2},
    "ppo": {"algorithm": "ppo", "lora.rank": 2},
    "game": {"env": Echo, "reward": None, "sampling.max_new_tokens": 60, "sampling.temperature": 3.0},
    "failing": {"reward": sometimes_failing, "schedule.updates": 6},
    "tied": {"reward": lambda answer: 1},
}
OUTCOMES = query("select distinct outcome from rollouts order by 1")
CHANGES = {
    "algorithm": ("plain", "dr_grpo", weights),
    "seed": ("plain", 1, weights),
    "sampling.temperature": ("plain", 0.5, weights),
    "sampling.top_p": ("plain", 0.5, weights),
    "sampling.max_new_tokens": ("plain", 4, weights),
    "sampling.max_prompt_tokens": ("plain", 7, weights),
    "sampling.ignore_eos": ("plain", True, OUTCOMES),
    "batch.prompts": ("plain", 3, weights),
    "batch.answers_per_prompt": ("plain", 3, weights),
    "batch.minibatches": ("plain", 4, weights),
    "batch.drop_ties": ("tied", True, query("select count(*) from steps")),
    "batch.micro_tokens": ("plain", 10, weights),  # by rounding alone, as with the next
    "cache.share_prompts": ("plain", False, weights),
    "schedule.updates": ("plain", 2, weights),
    "schedule.max_staleness": ("plain", 2, query("select max(staleness) from rollouts")),
    "schedule.checkpoint_every": ("plain", 2, checkpoints),
    "schedule.keep_checkpoints": ("plain", 1, checkpoints),
    "schedule.patience": ("tied", 1, lambda run: run.status),
    "optimizer.lr": ("plain", 1e-3, weights),
    "optimizer.schedule": ("plain", "linear", weights),
    "optimizer.warmup": ("plain", 1, weights),
    "optimizer.beta1": ("plain", 0.5, weights),
    "optimizer.beta2": ("plain", 0.5, weights),
    "optimizer.weight_decay": ("plain", 0.1, weights),
    "optimizer.max_grad_norm": ("plain", 1e-3, weights),
    "loss.advantage": ("plain", "centered", weights),
    "loss.objective": ("plain", "sequence_clip", weights),
    "loss.entropy": ("plain", 0.1, weights),
    "loss.overlong": ("plain", 0.9, weights),
    "loss.kl": ("plain", 0.1, weights),
    "loss.clip_low": ("plain", 0.01, weights),
    "loss.clip_high": ("plain", 0.01, weights),
    "loss.max_weight": ("plain", 1.0, weights),
    "loss.normalize": ("plain", "token", weights),
    "critic.lr": ("ppo", 1e-4, weights),
    "critic.baseline": ("ppo", "update", weights),
    "critic.gamma": ("ppo", 0.9, weights),
    "critic.lam": ("ppo", 0.9, weights),
    "lora.rank": ("ppo", 1, weights),
    "lora.alpha": ("ppo", 4, weights),
    "lora.targets": ("ppo", ["q_proj"], weights),
    "cache.gigabytes": ("plain", 4e-5, weights),
    "placement.engines": ("plain", 2, query("select count(distinct engine) from events")),
    "placement.learners": ("plain", 2, lambda run: len(list(run.checkpoint.glob("training/*.distcp")))),
    "placement.precision": ("plain", "bf16", weights),
    "turns.limit": ("game", 2, query("select max(turns) from rollouts")),
    "turns.max_tokens": ("game", 20, query("select max(len(token_ids)) <= 20 from rollouts")),
    "turns.timeout": ("game", 1e-3, OUTCOMES),
    "grading.timeout": ("plain", 1e-3, OUTCOMES),
    "grading.workers": ("plain", 1, query("select count(distinct parts['pid']) from rollouts")),
    "grading.concurrency": ("plain", 1, figure("overlapped")),
    "monitor.alarm": ("failing", 0.01, query("select step from alarms")),
    "monitor.healthy": ("failing", 0.5, query("select step from alarms")),
    "monitor.canaries": ("plain", 0, query("select count(*) > 0 from canaries")),
    "eval.dataset": ("plain", ["3?"], query("select samples from evals")),
    "eval.every": ("plain", 1, query("select step from evals")),
    "eval.samples": ("plain", 2, query("select samples from evals")),
    "eval.threshold": ("plain", -1.0, query("select accuracy from evals")),
    "cost.gpu_hour": ("plain", 1.0, lambda run: run.report().gpu_hour),
}
# These need more than a short run to show, or have one value that works here.
ELSEWHERE = {
    "gpus": "bundled/test_gpu_runs.py",
    "schedule.checkpoint_minutes": "test_recovery.py",
    "schedule.stall_seconds": "test_recovery.py",
    "backend": "test_backends.py",
    "placement.engine": "test_vllm.py",
    "placement.vllm": "test_vllm.py",
    "placement.vllm_args": "test_vllm.py",
    "placement.servers": "test_vllm.py",
    "placement.tensor_parallel": "test_vllm.py, on GPUs",
    "placement.transfer": "test_scaling.py",
    "placement.cluster": "test_cluster.py",
    "cache.keep_on_update": "bundled/test_engine.py",
    "grading.gigabytes": "env/test_graders.py",
    "monitor.on_alarm": "test_alarms.py",
    "monitor.webhook": "detect/test_monitor.py",
    "monitor.silence": "detect/test_monitor.py",
}


def test_every_setting_is_accounted_for():
    assert sorted([*CHANGES, *ELSEWHERE]) == sorted(name for name, _ in fields())


@pytest.fixture(scope="module")
def train(tiny, tmp_path_factory):
    def start(context, changes):
        flat = {"reward": varied, "sampling.max_new_tokens": 16, "batch.prompts": 4, "batch.answers_per_prompt": 4}
        flat |= {
            "schedule.updates": 3,
            "schedule.max_staleness": 0,
            "optimizer.lr": 5e-3,
            "placement.precision": "fp32",
        }
        arguments = {}
        for name, value in (flat | CONTEXTS[context] | changes).items():
            section, _, key = name.partition(".")
            arguments[section] = arguments.get(section, {}) | {key: value} if key else value
        dataset = [f"{n}+{n}?" for n in range(20)]
        run = nibble.train(tiny, dataset=dataset, gpus=0, out=tmp_path_factory.mktemp("run"), **arguments)
        with contextlib.suppress(nibble.RunError):  # a limit that nothing meets is a change too
            run.wait()
        return run

    return start, cache(lambda context: start(context, {}))


@pytest.mark.slow
@pytest.mark.parametrize("context", ["plain", "ppo"])
def test_an_unchanged_run_gives_the_same_weights(train, context):
    start, usual = train
    assert weights(start(context, {})) == weights(usual(context))


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_changing_a_setting_changes_the_run(train, name):
    (start, usual), (context, value, seen) = train, CHANGES[name]
    changed = start(context, {name: value})
    assert (usual(context).status, changed.status == "failed") == ("finished", name.endswith(".timeout"))
    assert seen(changed) != seen(usual(context))
