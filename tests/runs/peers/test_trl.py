"""Real TRL trainers, with and without the recorder."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

import nibble
from nibble.audit.importers.ledger import import_logs
from nibble.backends.trl import record
from tests.core.ledger.samples import column, rows
from tests.docs.samples import run, sample

trl = pytest.importorskip("trl", reason='needs TRL: pip install ".[trl]"')
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def hashed(completions, **_):
    return [zlib.crc32(turns[0]["content"].encode()) / 2**32 for turns in completions]


async def length(completions, **_):
    await asyncio.sleep(0)
    return [None if number % 2 else len(turns[0]["content"]) for number, turns in enumerate(completions)]


def flaky(completions, **_):
    return [nibble.SandboxError("down") if number == 1 else 1.0 for number, _ in enumerate(completions)]


def make(model, folder, kind="GRPO", rewards=(hashed, length), **changes):
    from datasets import Dataset

    settings = {
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "max_steps": 2,
        "learning_rate": 1e-4,
        "reward_weights": [1.0, 0.1],
        "beta": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": f"{n}+{n}?"}]} for n in range(16)])
    arguments = getattr(trl, f"{kind}Config")(output_dir=str(folder), **settings | changes)
    return getattr(trl, f"{kind}Trainer")(str(model), list(rewards), arguments, prompts)


def assert_matches_trls_log(out, history):
    logged = [entry for entry in history if "reward" in entry]
    means = rows(
        out, "select avg(reward), avg(parts['hashed']), avg(parts['length']) from rollouts group by step order by step"
    )
    assert means == [pytest.approx((e["reward"], e["rewards/hashed/mean"], e["rewards/length/mean"])) for e in logged]
    assert column(out, "select loss from steps") == [entry["loss"] for entry in logged]
    assert nibble.open(out).verify().ok


@pytest.mark.parametrize(("real", "kind"), [(True, "GRPO"), (False, "RLOO")])
def test_the_wrapper_changes_no_weight_and_its_ledger_matches_trls_log(real, kind, tiny, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct" if real else tiny
    (plain := make(model, tmp_path / "a", kind)).train()
    wrapped = make(model, tmp_path / "b", kind, log_completions=real)
    first = next(wrapped.model.parameters()).clone()
    run(sample("trl").replace("runs/a", str(tmp_path / "run")), trainer=wrapped)
    assert all(map(torch.equal, plain.model.parameters(), wrapped.model.parameters()))
    assert not torch.equal(first, next(wrapped.model.parameters()))
    assert [(f.__name__, inspect.iscoroutinefunction(f)) for f in wrapped.reward_funcs] == [
        ("hashed", False),
        ("length", True),
    ]
    assert_matches_trls_log(tmp_path / "run", wrapped.state.log_history)
    if kind == "RLOO":  # which dumps no completions
        return

    with pytest.raises(nibble.NibbleError, match="hashed, length"):
        import_logs(tmp_path / "b", tmp_path / "imported")
    import_logs(tmp_path / "b", tmp_path / "imported", columns={"reward": "hashed+length"})
    query = "select step, prompt, round(parts['hashed'], 5), round(advantage, 5) from rollouts"
    assert rows(tmp_path / "imported", query) == rows(tmp_path / "run", query)


def test_a_failure_ends_the_run_on_the_record_unless_it_is_to_be_left_out(tiny, tmp_path):
    trainer = make(tiny, tmp_path / "a", rewards=(hashed, flaky))
    with pytest.raises(nibble.SandboxError), record(trainer, tmp_path / "raised"):
        trainer.train()
    assert column(tmp_path / "raised", "select outcome from rollouts") == [
        "cancelled",
        "sandbox_error",
        *["cancelled"] * 2,
    ]
    assert nibble.open(tmp_path / "raised").status == "failed"

    trainer = make(tiny, tmp_path / "b", rewards=(hashed, flaky), scale_rewards="none")
    with record(trainer, tmp_path / "left", leave_out_failures=True):
        trainer.train()
    found = rows(tmp_path / "left", "select outcome, trained, reward, advantage from rollouts where step = 1")
    assert found.pop(1) == ("sandbox_error", False, None, None)
    mean = sum(reward for _, _, reward, _ in found) / 3
    assert [advantage for *_, advantage in found] == pytest.approx(
        [reward - mean for _, _, reward, _ in found], abs=1e-6
    )


def test_two_processes_write_one_ledger(tiny, tmp_path):
    def start(rank):
        group = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(20000 + os.getpid() % 10000)}
        return subprocess.Popen([sys.executable, "-m", __name__, tiny, tmp_path], env=os.environ | group | address)

    assert [process.wait() for process in [start("0"), start("1")]] == [0, 0]
    assert_matches_trls_log(tmp_path / "run", json.loads((tmp_path / "history.json").read_text()))
    # Each rank has six answers, so the middle group of three lies on both.
    shape = "select count(*), count(distinct prompt), count(distinct rank) from rollouts "
    shape += "where step = 2 group by group_id order by group_id"
    assert rows(tmp_path / "run", shape) == [(4, 1, 1), (4, 1, 2), (4, 1, 1)]


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    trainer = make(sys.argv[1], folder / "trl", per_device_train_batch_size=6)
    with record(trainer, folder / "run", leave_out_failures=True):
        trainer.train()
    if trainer.is_world_process_zero():
        (folder / "history.json").write_text(json.dumps(trainer.state.log_history))
