"""Measures the threads and memory of a process tree, cheaply enough to poll many times a second."""

import contextlib
import os
from pathlib import Path

_HAS_CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children").exists()


def thread_counts(pid: int, most: int) -> dict[int, int]:
    """Returns the thread count of a process and of each descendant, by pid. It may stop after `most` processes."""
    if not _HAS_CHILDREN:
        return _thread_counts_by_psutil(pid)
    threads: dict[int, int] = {}
    waiting = [pid]
    while waiting and len(threads) <= most:
        member = waiting.pop()
        with contextlib.suppress(OSError):  # it has just ended
            tasks = list(Path(f"/proc/{member}/task").iterdir())
            threads[member] = len(tasks)
            waiting += [int(child) for task in tasks for child in (task / "children").read_bytes().split()]
    return threads


def _thread_counts_by_psutil(pid: int) -> dict[int, int]:
    import psutil

    threads = {}
    with contextlib.suppress(psutil.Error):
        for member in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                threads[member.pid] = member.num_threads()
    return threads


def resident_bytes(pid: int) -> int:
    """Returns a process's resident memory, on Linux without shared files such as libraries, or 0 if it has ended."""
    if _HAS_CHILDREN:
        try:
            _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
        except (OSError, ValueError):
            return 0
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    import psutil

    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0
