"""What this machine has, found without importing torch into the user's process."""

import ctypes
import os
import subprocess
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int


def this_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Machine(cores, _count_gpus())


def _count_gpus() -> int:
    """The GPUs that torch can use, which a CPU build or CUDA_VISIBLE_DEVICES makes fewer than are plugged in."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    ask = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(ask, capture_output=True, text=True, check=True).stdout.split()[-1])
