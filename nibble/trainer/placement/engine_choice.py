"""Chooses the engine and the route by which weights reach it, and finds placement settings that conflict."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from nibble.config.settings import Settings
from nibble.core.extras import install
from nibble.trainer.placement.plan import Transfer

_LARGEST_RANK = 512  # the largest LoRA rank that vLLM serves


@dataclass(frozen=True)
class Software:
    vllm: bool = False  # a `vllm` command was found
    importable: bool = False  # the learner can import that same vLLM, which a direct transfer needs


def _how_to_install() -> str:
    return f"{install('vllm')}, or name its command in placement.vllm"


def choose_engine(s: Settings, software: Software) -> tuple[Literal["torch", "vllm"], str | None]:
    """Returns the engine to generate with, and a warning if a run on GPUs has to fall back on the torch engine."""
    p = s.placement
    if p.engine != "auto":
        return p.engine, None
    if p.servers or p.vllm or p.vllm_args:
        return "vllm", None
    if s.gpus and not software.vllm:
        return "torch", f"vLLM was not found, so the torch engine generates; for speed, {_how_to_install()}"
    if s.gpus and s.sampling.top_p < 1:
        return "torch", "sampling.top_p is below 1, so the torch engine generates; for vLLM, set placement.engine"
    return "vllm" if s.gpus else "torch", None


def choose_transfer(s: Settings, engine: str, software: Software) -> Transfer:
    p = s.placement
    if engine == "torch":
        return "files" if p.cluster or p.transfer == "files" else "memory"
    if s.lora.rank:
        return "adapters"
    if p.transfer == "files" or p.servers or not (s.gpus and software.importable):
        return "files"
    return "ipc" if s.gpus == 1 else "nccl"


def placement_clashes(s: Settings, software: Software) -> Iterator[tuple[str, str]]:
    """Yields (setting, problem) for each setting that cannot work with the chosen engine, or would be ignored."""
    p, (engine, _) = s.placement, choose_engine(s, software)
    if p.cluster and s.gpus == 1:
        yield "placement.cluster", "one GPU is shared on one machine; run there, or raise gpus"
    if p.transfer == "direct" and choose_transfer(s, engine, software) not in ("ipc", "nccl"):
        need = "GPUs, full weights, and a vLLM that nibble starts from its own environment"
        yield "placement.transfer", f"a direct transfer needs {need}; leave it out"
    if p.tensor_parallel not in (None, 1) and (engine == "torch" or s.gpus < 2):
        yield "placement.tensor_parallel", "it needs vLLM and several GPUs; remove it"
    if engine == "torch":
        for name in ("vllm", "vllm_args", "servers"):
            if getattr(p, name):
                yield (f"placement.{name}", "the torch engine does not use it; remove it, or set placement.engine")
        return
    if s.sampling.top_p < 1 and (p.servers or not s.gpus):
        fix = "use 1, or placement.engine='torch'"
        yield "sampling.top_p", f"only a vLLM that nibble starts on GPUs says which tokens it kept; {fix}"
    if s.lora.rank and not s.cache.keep_on_update:
        yield ("cache.keep_on_update", "on vLLM an answer keeps its adapter, so nothing is recomputed; remove it")
    if (s.lora.rank or 0) > _LARGEST_RANK:
        yield "lora.rank", f"vLLM serves adapters up to rank {_LARGEST_RANK}; lower it"
    if p.servers:
        own = {f"placement.{name}": getattr(p, name) for name in ("vllm", "vllm_args", "tensor_parallel", "engines")}
        for field, value in (own | {"cache.gigabytes": s.cache.gigabytes}).items():
            if value is not None:
                yield field, "the servers in placement.servers are already running; remove it"
    elif not software.vllm:
        what = f"{p.vllm!r} is not a command" if p.vllm else "there is no `vllm` command on PATH"
        yield "placement.vllm" if p.vllm else "placement.engine", f"{what}; {_how_to_install()}"
