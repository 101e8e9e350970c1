"""Feeds a running program, gathers its output, and holds it to its limits."""

import contextlib
import os
import selectors
import subprocess
import time
from typing import IO

from nibble.env.sandbox.programs import Execution, Limit, Limits, finished
from nibble.env.sandbox.usage import resident_bytes, thread_counts

_START_SECONDS = 30.0  # the program's own time starts when it does
_POLL_SECONDS = 0.02


def watch(
    process: "subprocess.Popen[bytes]", ready_pipe: IO[bytes], stdin: bytes, limits: Limits, helpers: int
) -> Execution:
    """Feeds `stdin` to a started process, and returns its output once it exits or exceeds one of `limits`.

    The caller must kill a process that exceeded a limit. A byte on `ready_pipe` says that the sandbox is up and the
    program has started, and ChildProcessError is raised if none comes. `helpers` is how many processes belong to the
    sandbox itself, which do not count against the limit on processes.
    """
    assert process.stdin and process.stdout and process.stderr  # noqa: PT018
    read = {stream.fileno(): bytearray() for stream in (process.stdout, process.stderr, ready_pipe)}
    stdout, stderr, started = read.values()
    began = polled = time.monotonic()
    limit: Limit | None = None
    with selectors.DefaultSelector() as selector:
        for descriptor in read:
            selector.register(descriptor, selectors.EVENT_READ)
        os.set_blocking(process.stdin.fileno(), False)
        selector.register(process.stdin.fileno(), selectors.EVENT_WRITE)
        unwritten, exited = memoryview(stdin), False
        while limit is None:
            ready = selector.select(0 if exited else _POLL_SECONDS) if selector.get_map() else []
            for key, _ in ready:
                if key.fd not in read:
                    unwritten = _feed(key.fd, unwritten)
                    if not unwritten:
                        selector.unregister(key.fd)
                        process.stdin.close()
                elif data := os.read(key.fd, 2**16):
                    read[key.fd] += data
                    began = time.monotonic() if read[key.fd] is started else began
                else:
                    selector.unregister(key.fd)
            if exited and not ready:
                break
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0 if selector.get_map() else _POLL_SECONDS)
                exited = True
            now = time.monotonic()
            if len(stdout) + len(stderr) > limits.output_bytes and started:
                limit = "output"
            elif not exited and now - began > (limits.seconds if started else _START_SECONDS):
                limit = "time"
            elif started and now - max(polled, began) > _POLL_SECONDS:
                polled, limit = now, _exceeded_limit(process.pid, limits, helpers)
    if not started:
        raise ChildProcessError(stderr.decode(errors="replace").strip()[-300:] or "it printed no error")
    out, err = bytes(stdout[: limits.output_bytes]), bytes(stderr[: limits.output_bytes])
    return finished(out, err, None if limit else process.returncode, limit, time.monotonic() - began)


def _feed(descriptor: int, data: memoryview) -> memoryview:
    try:
        return data[os.write(descriptor, data) :]
    except BrokenPipeError:
        return data[:0]


def _exceeded_limit(pid: int, limits: Limits, helpers: int) -> Limit | None:
    threads = thread_counts(pid, most=limits.processes + helpers)
    if sum(threads.values()) > limits.processes + helpers:
        return "processes"
    return "memory" if sum(map(resident_bytes, threads)) > limits.memory_bytes else None
