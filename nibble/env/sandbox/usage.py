"""How many processes a process has started, and how much memory they hold. Cheap enough to ask many times a second."""

import contextlib
import os
from pathlib import Path

_HAS_CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children").exists()


def family(pid: int, most: int) -> dict[int, int]:
    """The threads of a process and of each descendant. It stops counting past `most`."""
    if not _HAS_CHILDREN:
        return _family_by_search(pid)
    threads: dict[int, int] = {}
    waiting = [pid]
    while waiting and len(threads) <= most:
        member = waiting.pop()
        with contextlib.suppress(OSError):  # it has just ended
            tasks = list(Path(f"/proc/{member}/task").iterdir())
            threads[member] = len(tasks)
            waiting += [int(child) for task in tasks for child in (task / "children").read_bytes().split()]
    return threads


def _family_by_search(pid: int) -> dict[int, int]:
    import psutil

    threads = {}
    with contextlib.suppress(psutil.Error):
        for member in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                threads[member.pid] = member.num_threads()
    return threads


def resident_bytes(pid: int) -> int:
    """Less what it shares with files, such as libraries. 0 for a process that has ended."""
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
