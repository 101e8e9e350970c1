"""Whole runs against real vLLM servers."""

import contextlib
import os
import signal
import socket
import subprocess

import httpx
import numpy as np
import pytest
import torch

import nibble
from benchmarks import learning, sums
from nibble.trainer.inference.vllm.command import QUIET
from tests.core.ledger.samples import column, rows
from tests.runs.serving import Server
from tests.tiny import save_tiny
from tests.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_an_unsupported_version_is_refused_before_launch(arguments, tmp_path):
    (command := tmp_path / "vllm").write_text("#!/bin/sh\necho 0.11.2\n")
    command.chmod(0o755)
    with pytest.raises(nibble.ConfigError, match=r"placement\.vllm: is vLLM 0\.11\.2, and nibble needs 0\.32"):
        nibble.train(**arguments, placement={"vllm": command})
    assert not arguments["out"].exists()


def test_the_real_model_learns(vllm, tmp_path, monkeypatch, family):
    monkeypatch.setenv("PATH", f"{os.path.dirname(vllm)}{os.pathsep}{os.environ['PATH']}")  # noqa: PTH120
    run = nibble.train(
        "smollm2-135m",
        sums.reward,
        sums.rows(1)[0],
        out=tmp_path / "run",
        placement={"engine": "vllm"},
        sampling={"max_new_tokens": sums.NEW_TOKENS},
        batch={"prompts": sums.PROMPTS},
        schedule={"updates": 16},
        **learning.QUICK,
    ).wait()
    rewards = column(run.path, "select reward from steps")
    print(run.sql("select step, reward, logprob_gap, logprob_drift, staleness, seconds from steps"))
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.25
    assert max(column(run.path, "select logprob_gap from steps")) < 0.1
    assert (run.verify().ok, column(run.path, "select message from events where kind = 'warning'")) == (True, [])
    until(lambda: not family())
    replayed = run.replay(steps=":4")
    assert (replayed.ok, replayed.seeded, replayed.updates) == (True, replayed.checked, 4)


def test_a_server_that_is_killed_mid_run_is_replaced_and_no_prompt_is_lost(vllm, wide, arguments, family):
    updates = 10
    run = nibble.train(
        **arguments
        | {"model": wide, "dataset": [f"{n}?" for n in range(4 * updates)], "schedule": {"updates": updates}}
        | {"sampling": {"max_new_tokens": 200, "ignore_eos": True}, "optimizer": {"lr": 1e-4}},
        placement={"vllm": vllm, "vllm_args": ["--max-num-seqs=12"]},
    )
    until(lambda: len(run.sql("from steps")) >= 3, seconds=900)
    [engine] = family("nibble-engine")
    [core] = [child for child in engine.children(recursive=True) if "EngineCor" in child.name()]
    old = engine.children(recursive=True)
    core.kill()
    run.wait()
    [told] = column(run.path, "select message from events where kind = 'replaced'")
    assert "its 0 answers" not in told
    once = "select count(distinct prompt), count(*), count(*) filter (trained) from rollouts"
    assert rows(run.path, once) == [(4 * updates, 16 * updates, 16 * updates)]
    assert column(run.path, "select count(*) from rollouts where token_versions[1] < token_versions[-1]")[0] > 0
    assert column(run.path, "select max(staleness) from rollouts")[0] <= 2
    assert max(column(run.path, "select logprob_gap from events where kind = 'weights'")) < 0.05
    assert "'max_num_seqs': 12" in (run.path / "logs/engine-0.log").read_text()
    assert run.verify().ok
    replayed = run.replay()
    assert (replayed.disagree, replayed.seeded) == ([], 16 * updates)
    until(lambda: not family() and not any(process.is_running() for process in old))


def test_a_server_that_freezes_while_idle_is_replaced_with_its_stack_logged(vllm, wide, arguments, family):
    changes = {"model": wide, "schedule": {"updates": 12, "stall_seconds": 20}}
    run = nibble.train(**arguments | changes, placement={"vllm": vllm})
    until(lambda: len(run.sql("from steps")) >= 1, seconds=900)
    [engine] = family("nibble-engine")
    [core] = [child for child in engine.children(recursive=True) if "EngineCor" in child.name()]
    # Python's dump of the stacks can crash on a thread that is running. So the core is given no work until it is idle.
    front_end = core.parent()
    front_end.suspend()
    until(lambda: core.cpu_percent(interval=0.5) == 0)
    core.suspend()
    front_end.resume()  # and it goes on answering health checks
    run.wait()
    [told] = column(run.path, "select message from events where kind = 'replaced'")
    assert "showed no progress" in told
    assert rows(run.path, "select count(*), count(*) filter (trained) from rollouts") == [(192, 192)]
    assert "run_engine_core" in (run.path / "logs/engine-0.log").read_text()


_LINEAR = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {}),
        ("gemma3", {}),
        ("qwen3_moe", {"moe_intermediate_size": 64}),
        ("gpt_oss", {"tie_word_embeddings": False, "max_position_embeddings": 131_072}),
        ("qwen3_5", _LINEAR),
    ],
)
def test_each_architecture_trains_and_its_weights_arrive(kind, changes, vllm, arguments, tmp_path):
    """`gemma3` and `qwen3_5` are multimodal checkpoints. The gap would grow if any weight failed to arrive."""
    shape = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "intermediate_size": 64}
    model = save_tiny(tmp_path / "model", kind, initializer_range=0.05, **shape | changes)
    placement = {"vllm": vllm, "precision": "bf16" if kind in ("gpt_oss", "qwen3_5") else "auto"}
    run = nibble.train(**arguments | {"model": model}, placement=placement).wait()
    gaps = column(run.path, "select logprob_gap from events where kind = 'weights'")
    assert len(gaps) == 4
    assert max(gaps) < 0.05
    assert column(run.path, "select message from events where kind in ('warning', 'replaced')") == []


@pytest.mark.parametrize("words", [(), ("lora.rank=8", "--adapter=a", "--adapter=b")], ids=["whole", "adapters"])
def test_nibble_serve_streams_stops_and_trains_on_vllm(words, vllm, wide, tmp_path):
    name, usual = "b" if words else wide.name, ("sampling.max_new_tokens=12", "optimizer.lr=1e-3")
    with contextlib.closing(Server(tmp_path, f"model={wide}", f"placement.vllm={vllm}", *usual, *words)) as server:
        text = server.chat(name, seed=3).choices[0].message.content
        assert "".join(chunk.choices[0].delta.content for chunk in server.chat(name, seed=3, stream=True)) == text
        assert server.chat(name, seed=3, stop=text[3:5]).choices[0].message.content == text.partition(text[3:5])[0]
        updates = [server.client.train([server.group(name, n=8)]) for _ in range(2)]
        assert server.versions()[name] == 2
    assert updates[1]["logprob_drift"] < 0.05
    assert column(tmp_path, "select message from events where kind in ('warning', 'replaced')") == []
    assert nibble.open(tmp_path).status == "stopped"


def test_runs_attach_to_a_running_server_and_leave_it_running(vllm, wide, arguments, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"http://127.0.0.1:{free.getsockname()[1]}"
    placement = {"servers": [address]}
    with pytest.raises(nibble.ConfigError, match="server 1 does not answer as vLLM"):
        nibble.train(**arguments | {"model": wide}, placement=placement)
    options = "--tokens-only --logprobs-mode processed_logprobs --enforce-eager --dtype float32 --host 127.0.0.1"
    server = subprocess.Popen(
        [vllm, "serve", wide, *options.split(), "--port", address.rpartition(":")[2], "--gpu-memory-utilization=0.2"],
        env=os.environ | QUIET | {"VLLM_SERVER_DEV_MODE": "1"},
        start_new_session=True,
    )

    def healthy():
        assert server.poll() is None
        try:
            return httpx.get(f"{address}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        until(healthy, seconds=900)
        with pytest.raises(nibble.ConfigError, match=r"must be started with .*--enable-lora"):
            nibble.train(**arguments | {"model": wide}, placement=placement, lora={"rank": 2})
        for name in ("first", "second"):  # the second finds the first one's weights there
            run = nibble.train(**arguments | {"model": wide, "out": tmp_path / name}, placement=placement).wait()
            assert max(column(run.path, "select logprob_gap from events where kind = 'weights'")) < 0.05
        assert healthy()
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.parametrize(
    ("gpus", "changes", "transfer"),
    [
        (0, {"lora": {"rank": 2}}, "as LoRA adapter files"),
        (1, {}, "by CUDA IPC"),
        (1, {"sampling": {"max_new_tokens": 8, "top_p": 0.9}}, "by CUDA IPC"),
        (2, {}, "by NCCL"),
        (4, {"placement": {"learners": 2, "tensor_parallel": 2}}, "by NCCL"),
    ],
)
def test_weights_arrive_by_each_route(gpus, changes, transfer, vllm, wide, arguments):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs, and vLLM in this environment")
    placement = {"vllm": vllm} | changes.get("placement", {})
    common = {"model": wide, "gpus": gpus, "schedule": {"updates": 8}, "placement": placement}
    run = nibble.train(**arguments | changes | common).wait()
    assert transfer in column(run.path, "select message from events where kind = 'placement'")[0]
    assert column(run.path, "select message from events where kind in ('warning', 'replaced')") == []
    # The run may end before its last versions are loaded, since nothing is sampled with them.
    assert column(run.path, "select max(step) from events where kind = 'weights'")[0] >= 5
