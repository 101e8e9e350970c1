"""Sets a process up to compute fast: the allocator, and its share of the cores."""

import ctypes
import gc
import mmap
import platform
from typing import Any

import torch
from numpy.typing import NDArray

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor when it is freed, and the next one faults its pages in again.

    That can take half of an update's time on the CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """For after loading, whose temporary copies would otherwise stay resident."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copies an array to a GPU without waiting for the kernels that are queued there. The CPU shares its memory."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def free_memory() -> None:
    """For after running out of it, once the exception and its frames are gone."""
    gc.collect()
    return_freed_memory()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


class Cores:
    """Splits the CPU's cores among the processes that are busy right now, by one shared byte for each.

    Two processes with a core each compute more than one with both, and a process that works alone should
    have them all. More threads than cores is far slower than either, since OpenMP's threads spin.
    With no descriptor, the process always takes all of `cores`.
    """

    def __init__(self, descriptor: int | None, seat: int, cores: int) -> None:
        self._busy = bytearray(seat + 1) if descriptor is None else mmap.mmap(descriptor, 0)
        self._seat, self._cores = seat, cores
        self._threads = 0

    def work(self) -> None:
        """Takes this process's share. Cheap enough to call between layers."""
        self._busy[self._seat] = 1
        threads = max(1, self._cores // sum(self._busy[:]))
        if threads != self._threads:
            self._threads = threads
            torch.set_num_threads(threads)

    def rest(self) -> None:
        self._busy[self._seat] = 0
