"""Builds the arguments and the environment variables with which `vllm serve` is started."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from nibble.config.models import Model
from nibble.config.settings import Settings
from nibble.trainer.messages import WorkerSetup
from nibble.trainer.placement.memory import MOST_RUNNING, total
from nibble.trainer.placement.plan import NODE_ADDRESS

# vLLM's routes for updating weights change between minor versions, and nibble's calls match this version.
SUPPORTED = "0.32"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_HOST_IP": "127.0.0.1"}

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that `--max-lora-rank` takes


def weights_needing_plugin(model: Model, on_cpu: bool) -> str | None:
    """Describes the weights that vLLM cannot update without plugin/nibble_reload.py, or returns None if it can."""
    if model.family == "gpt_oss":
        return "gpt-oss's experts and sinks"
    if on_cpu and model.shape.used < 1:
        return "experts on the CPU"
    return "a tied head on the CPU" if on_cpu and model.shape.tied else None


def needs_plugin(setup: WorkerSetup) -> bool:
    return not setup.settings.placement.servers and weights_needing_plugin(setup.model, not setup.gpus) is not None


def adapter_slots(settings: Settings, adapters: Sequence[str]) -> int:
    """Returns how many LoRA adapters a server must hold at once: the versions that answers still use, and the next."""
    return (settings.schedule.max_staleness + 2) * (len(adapters) or 1)


def serve_arguments(setup: WorkerSetup, socket: Path) -> list[str]:
    s, plan, model = setup.settings, setup.plan, setup.model
    longest = max(setup.longest_prompt, len(setup.probe)) + s.sampling.max_new_tokens
    options: dict[str, object] = {
        "uds": socket,  # the weight routes have no authentication, so they get no port at all
        "revision": model.revision,
        "dtype": "bfloat16" if plan.bf16 else "float32",
        "max-model-len": min(longest, model.context or longest),
        "max-num-seqs": MOST_RUNNING[bool(setup.gpus)],
        # By default its largest CUDA graph is for 512 sequences, and a larger step would run without one.
        "max-cudagraph-capture-size": MOST_RUNNING[True] if setup.gpus else None,
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",
        "scheduling-policy": "priority",  # so that the probe does not wait behind answers
        "tensor-parallel-size": plan.tensor_parallel,
        "kv-cache-memory-bytes": int(plan.kv_bytes),
        # With the cache's size given, this is only what must be free at the start.
        "gpu-memory-utilization": round(min(0.9, total(plan.engine_memory) / plan.capacity), 3) or 0.001,
    }
    # A multimodal model's processor needs the tokenizer that --tokens-only would leave out.
    flags = ["--enable-scale-out", "--language-model-only"] if model.multimodal else ["--tokens-only"]
    flags += ["--disable-uvicorn-access-log", *(["--return-sampling-mask"] if s.sampling.top_p < 1 else [])]
    if not setup.gpus:  # on the CPU, vLLM crashes on a seeded request whose prompt it computes in chunks
        flags += ["--enforce-eager", "--no-enable-chunked-prefill"]
        flags += ["--no-enable-prefix-caching"] * model.recurrent  # caching a recurrent state needs those chunks
    if plan.transfer in ("ipc", "nccl"):
        options["weight-transfer-config"] = json.dumps({"backend": plan.transfer})
    if needs_plugin(setup):
        options["worker-extension-cls"] = "nibble_reload.Extension"
    if s.lora.rank:
        flags.append("--enable-lora")
        options["max-lora-rank"] = next(rank for rank in _LORA_RANKS if rank >= s.lora.rank)
        options["max-loras"] = adapter_slots(s, setup.adapters)
    given = (f"--{name}={value}" for name, value in options.items() if value is not None)
    return ["serve", model.source, *given, *flags, *(s.placement.vllm_args or ())]


def serve_environment(setup: WorkerSetup) -> dict[str, str]:
    env = {**os.environ, **QUIET, "VLLM_SERVER_DEV_MODE": "1", "PYTHONFAULTHANDLER": "1"}
    if NODE_ADDRESS not in env:
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | env
    if needs_plugin(setup):
        plugin = str(Path(__file__).with_name("plugin"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), plugin]))
    if setup.gpus:
        visible = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[n] if any(visible) else str(n) for n in setup.gpus)
    if setup.plan.transfer == "adapters":
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if setup.plan.transfer == "ipc":  # the handles are pickled, and only this user can open the socket
        env["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    return env
