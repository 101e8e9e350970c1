"""Starts a vLLM server that cannot outlive this process, or attaches to one that is running."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import psutil

from nibble.core.errors import NibbleError
from nibble.trainer.inference.vllm.command import find_command, serve_arguments, serve_environment
from nibble.trainer.messages import WorkerSetup

_START_SECONDS = {True: 3600.0, False: 120.0}  # for its own server, which may download and compile, and for another
_HEALTH_SECONDS = 300.0  # of silence, after which a server counts as dead
# When its input closes, however this process ends, this ends the server's processes and removes the socket.
_GUARD = 'read line; kill -KILL "-$0" 2>/dev/null; rm -rf "$1"'


class ServerLostError(Exception):
    """It died, hung or was left half loaded. Only a new one will do."""


class VllmServer:
    def __init__(self, setup: WorkerSetup) -> None:
        addresses = setup.settings.placement.servers
        self.own, self._log = not addresses, setup.out / "logs" / f"{setup.role}.log"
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
        print(*arguments, flush=True)
        self._process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=serve_environment(setup))
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(os.getpgrp()), folder], stdin=subprocess.PIPE, start_new_session=True
        )
        return str(folder / "socket")

    async def wait_until_up(self) -> None:
        deadline = time.monotonic() + _START_SECONDS[self.own]
        while not await self.healthy():
            if self._process and self._process.poll() is not None:
                errors = re.findall(r"\b(?:\w*Error|error): .*", self._log.read_text(errors="replace"))
                causes = [error for error in errors if "See root cause above" not in error]
                raise NibbleError(f"vLLM did not start: {causes[-1] if causes else 'it gave no reason'}")
            if time.monotonic() > deadline:
                raise NibbleError(f"vLLM did not answer in {_START_SECONDS[self.own]:.0f} s")
            await asyncio.sleep(0.5)

    async def healthy(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return (await self._client.get("/health", timeout=_HEALTH_SECONDS)).is_success
        return False

    async def metrics(self) -> str:
        try:
            return (await self._client.get("/metrics")).text
        except httpx.TransportError as error:
            raise ServerLostError(f"/metrics: {type(error).__name__}") from error

    def abort_with_stacks(self) -> None:
        """Ends a frozen server that nibble started, in a way that has each of its processes log its stack."""
        for process in psutil.Process().children(recursive=True) if self._process else ():
            with contextlib.suppress(psutil.Error):
                if process.pid != self._guard.pid:
                    process.rlimit(psutil.RLIMIT_CORE, (1, 1))  # with this limit, Linux dumps no core anywhere
                    process.send_signal(signal.SIGABRT)
                    process.resume()

    async def watch(self) -> None:
        while await self.healthy():
            await asyncio.sleep(1)
        raise ServerLostError("it does not answer its health check")

    async def ask(self, route: str, body: object = None, **parameters: str) -> httpx.Response:
        """The reply may be a refusal, but comes from a server that lives."""
        try:
            reply = await self._client.post(route, json=body, params=parameters)
        except httpx.TransportError as error:
            raise ServerLostError(f"{route}: {type(error).__name__}") from error
        if reply.is_server_error and not await self.healthy():
            raise ServerLostError(f"{route}: {reply.text}")
        return reply

    async def order(self, route: str, body: object = None, **parameters: str) -> Any:
        """A step that must work."""
        reply = await self.ask(route, body, **parameters)
        if not reply.is_success:
            raise ServerLostError(f"{route}: {reply.status_code} {reply.text}")
        return reply
