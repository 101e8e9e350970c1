"""Starts a vLLM server that cannot outlive this process, or attaches to one that is running."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from nibble.core.errors import NibbleError
from nibble.core.logs import log
from nibble.trainer.inference.vllm.command import serve_arguments, serve_environment
from nibble.trainer.messages import WorkerSetup
from nibble.trainer.placement.vllm_command import find_command

_START_SECONDS = {True: 3600.0, False: 120.0}  # by whether nibble starts the server, which may download and compile
_HEALTH_SECONDS = 300.0  # a server that takes longer to answer a health check counts as dead
# This script's input closes when this process ends in any way. It then kills the server and removes the socket.
_CLEANUP_SCRIPT = 'read line; kill -KILL "-$0" 2>/dev/null; rm -rf "$1"'


class ServerLostError(Exception):
    """The vLLM server died, hung or was left with half-loaded weights, and must be replaced."""


class RequestRefusedError(Exception):
    """The vLLM server is alive, but did not carry out one request."""


class VllmServer:
    """An HTTP client of one vLLM server. The server is `managed` if nibble started it, and not the user."""

    def __init__(self, setup: WorkerSetup) -> None:
        addresses = setup.settings.placement.servers
        self.managed, self._log = not addresses, setup.out / "logs" / f"{setup.role}.log"
        self._process: subprocess.Popen[bytes] | None = None
        socket = None if addresses else self._start(setup)
        # One connection for each answer: the pool's search through idle ones grows with their number.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(
            base_url=addresses[setup.number] if addresses else "http://vllm",
            transport=httpx.AsyncHTTPTransport(uds=socket, limits=limits),
            timeout=None,
            trust_env=False,
        )

    def _start(self, setup: WorkerSetup) -> str:
        command = find_command(setup.settings.placement.vllm)
        if command is None:
            raise NibbleError("this machine has no `vllm` command; install it on every node")
        folder = Path(tempfile.mkdtemp(prefix="nibble-"))  # which only this user can enter
        arguments = [command, *serve_arguments(setup, folder / "socket")]
        log.info(shlex.join(arguments))
        self._process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=serve_environment(setup))
        self._cleanup = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, str(os.getpgrp()), folder], stdin=subprocess.PIPE, start_new_session=True
        )
        return str(folder / "socket")

    async def wait_until_up(self) -> None:
        deadline = time.monotonic() + _START_SECONDS[self.managed]
        while not await self.healthy():
            if self._process and self._process.poll() is not None:
                errors = re.findall(r"\b(?:\w*Error|error): .*", self._log.read_text(errors="replace"))
                causes = [error for error in errors if "See root cause above" not in error]
                raise NibbleError(f"vLLM did not start: {causes[-1] if causes else 'it gave no reason'}")
            if time.monotonic() > deadline:
                raise NibbleError(f"vLLM did not answer in {_START_SECONDS[self.managed]:.0f} s")
            await asyncio.sleep(0.5)

    async def healthy(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return (await self._client.get("/health", timeout=_HEALTH_SECONDS)).is_success
        return False

    async def metrics(self) -> str:
        with _lost_if_unreachable("/metrics"):
            return (await self._client.get("/metrics")).text

    def abort_with_stacks(self) -> None:
        """Ends a frozen server that nibble started, in a way that has each of its processes log its stack."""
        for process in psutil.Process().children(recursive=True) if self._process else ():
            with contextlib.suppress(psutil.Error):
                if process.pid != self._cleanup.pid:
                    process.rlimit(psutil.RLIMIT_CORE, (1, 1))  # with this limit, Linux dumps no core anywhere
                    process.send_signal(signal.SIGABRT)
                    process.resume()

    async def watch(self) -> None:
        while await self.healthy():
            await asyncio.sleep(1)
        raise ServerLostError("it does not answer its health check")

    async def post(self, route: str, body: object = None, **parameters: str) -> httpx.Response:
        """Posts a request. Raises `RequestRefusedError` on a refusal, or `ServerLostError` if the server is gone."""
        with _lost_if_unreachable(route):
            reply = await self._client.post(route, json=body, params=parameters)
        await self._check(route, reply)
        return reply

    async def events(self, route: str, body: object) -> AsyncGenerator[Any, None]:
        """Posts a request and yields the JSON of its server-sent events. Raises as `post` does."""
        with _lost_if_unreachable(route):
            async with self._client.stream("POST", route, json=body) as reply:
                await self._check(route, reply)
                async for line in reply.aiter_lines():
                    if line.startswith("data: {"):
                        event = json.loads(line.removeprefix("data: "))
                        if "error" in event and not await self.healthy():
                            raise ServerLostError(f"{route}: {event['error']}")
                        yield event

    async def command(self, route: str, body: object = None, **parameters: str) -> Any:
        """Posts a request that must succeed, and returns the response.

        Raises `ServerLostError` if the server is gone, and also if it refuses, since its state is then unknown.
        """
        try:
            return await self.post(route, body, **parameters)
        except RequestRefusedError as refusal:
            raise ServerLostError(f"{route}: {refusal}") from None

    async def _check(self, route: str, reply: httpx.Response) -> None:
        if reply.is_success:
            return
        await reply.aread()
        if reply.is_server_error and not await self.healthy():
            raise ServerLostError(f"{route}: {reply.text}")
        raise RequestRefusedError(f"vLLM answered {reply.status_code}: {reply.text[:500]}")


@contextlib.contextmanager
def _lost_if_unreachable(route: str) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise ServerLostError(f"{route}: {type(error).__name__}") from error
