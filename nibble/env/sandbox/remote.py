"""Runs a program on a service with SandboxFusion's API: POST /run_code."""

import base64
import functools
from typing import Any

import httpx

from nibble.core.errors import SandboxError
from nibble.core.retries import RequestError, retrying
from nibble.env.sandbox.programs import Execution, Limit, Limits, Program, finished

_MARGIN = 10.0  # seconds beyond the program's own, for the service's queue and the network
_ATTEMPTS = 3


def run_remote(url: str, program: Program, limits: Limits) -> Execution:
    request = {
        "language": "python",
        "code": program.code.decode(),
        "stdin": program.stdin.decode(),
        "files": {name: base64.b64encode(data).decode() for name, data in program.files.items()},
        "run_timeout": limits.seconds,
        "memory_limit_MB": limits.memory_bytes // 2**20,
    }
    url, seconds = url.rstrip("/").removesuffix("/run_code") + "/run_code", limits.seconds + _MARGIN
    try:
        reply = retrying(_ATTEMPTS, seconds)(_post)(url, request, seconds)
    except RequestError as error:
        raise SandboxError(f"the remote sandbox {error}; check Sandbox(url=...) and the service") from None
    try:
        return _read(reply.json(), limits)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise SandboxError(f"the remote sandbox's reply is not SandboxFusion's: {reply.text!r:.200}") from None


@functools.cache
def _client() -> httpx.Client:
    return httpx.Client()


def _post(url: str, request: dict[str, Any], seconds: float) -> httpx.Response:
    try:
        reply = _client().post(url, json=request, timeout=seconds)
    except httpx.TimeoutException:
        raise SandboxError(f"the remote sandbox did not reply within {seconds:g} s") from None
    except httpx.HTTPError as error:
        raise RequestError(f"cannot be reached ({type(error).__name__}: {error})") from None
    if not reply.is_success:
        status = reply.status_code
        raise RequestError(f"replied with HTTP {status}", status, reply.headers.get("retry-after"))
    return reply


def _read(reply: dict[str, Any], limits: Limits) -> Execution:
    result = reply.get("run_result") or {}
    if reply["status"] == "SandboxError" or result["status"] not in ("Finished", "TimeLimitExceeded"):
        raise SandboxError(f"the remote sandbox failed: {reply.get('message') or result.get('stderr')!s:.300}")
    stdout, stderr = ((result.get(name) or "").encode(errors="replace") for name in ("stdout", "stderr"))
    limit: Limit | None = "output" if len(stdout) + len(stderr) > limits.output_bytes else None
    limit = "time" if result["status"] == "TimeLimitExceeded" else limit
    code = None if limit else int(result["return_code"])
    size = limits.output_bytes
    return finished(stdout[:size], stderr[:size], code, limit, float(result.get("execution_time") or 0))
