"""The hardware that a run has, found without importing torch into the user's process."""

import ctypes
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from nibble.core.endings import last_line

_ASK_TORCH = """import json, torch
count, found, trouble = torch.cuda.device_count(), [], None
try:
    for gpu in map(torch.cuda.get_device_properties, range(count)):
        found.append([gpu.name, gpu.total_memory, gpu.major >= 8])
except RuntimeError as error:
    trouble = f"torch is built for CUDA {torch.version.cuda}, and says: {str(error).split('. ')[0].strip()}"
print(json.dumps([count, found, trouble]))"""
_ASK_SECONDS = 120


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # bytes
    flops: float  # dense bf16, at the maker's peak
    bandwidth: float  # bytes a second
    bf16: bool = True


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", 85e9, 312e12, 2.0e12),
        Gpu("h100", 85e9, 989e12, 3.35e12),
        Gpu("h200", 150e9, 989e12, 4.8e12),
        Gpu("b200", 191e9, 2250e12, 8e12),
        Gpu("l40s", 48e9, 362e12, 0.86e12),
        Gpu("l4", 24e9, 121e12, 0.3e12),
        Gpu("4090", 25e9, 165e12, 1.0e12),
    )
}


@dataclass(frozen=True)
class Machine:
    """The hardware of one machine, or of a whole cluster."""

    cores: int
    gpus: int
    memory: float = float("inf")  # bytes, of one machine
    gpu: Gpu = GPUS["a100"]  # the GPU with the least memory
    gpus_per_node: int = 8
    bf16: bool = False  # whether the CPU has bf16 instructions
    gpu_trouble: str | None = None  # why torch cannot use the GPUs that it counts


def this_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    bf16 = re.search(r"\b(avx512|amx)_bf16\b", _read("/proc/cpuinfo")) is not None
    limit = _read("/sys/fs/cgroup/memory.max").strip()  # a container's, or "max"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine = Machine(cores, 0, min(memory, int(limit)) if limit.isdigit() else memory, bf16=bf16)
    count, found, trouble = _gpus()
    if not found:
        return replace(machine, gpus=count, gpu_trouble=trouble)
    smallest = min(found, key=lambda gpu: gpu.memory)
    return replace(machine, gpus=count, gpus_per_node=count, gpu=smallest, gpu_trouble=trouble)


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _gpus() -> tuple[int, list[Gpu], str | None]:
    """Returns how many GPUs torch counts, a list of those that it can use, and why it cannot use all, or None.

    With a CPU build of torch, or with CUDA_VISIBLE_DEVICES, torch may count fewer than the machine has.
    """
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, [], None
    command = [sys.executable, "-P", "-c", _ASK_TORCH]
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_ASK_SECONDS)
    except subprocess.TimeoutExpired:
        return 1, [], f"torch did not list the GPUs in {_ASK_SECONDS} s"
    except subprocess.CalledProcessError as error:
        return 1, [], f"torch failed while it listed the GPUs: {last_line(error.stderr)}"
    count, listed, trouble = json.loads(output.stdout.splitlines()[-1])
    found = []
    for name, memory, bf16 in listed:
        # Speeds only steer the split and estimates, so an unknown card may borrow an A100's.
        like = next((gpu for gpu in GPUS.values() if gpu.name in name.lower()), GPUS["a100"])
        found.append(replace(like, name=name, memory=memory, bf16=bf16))
    return count, found, trouble
