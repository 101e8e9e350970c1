"""Refuses, before launch, a vLLM that nibble cannot train with."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import Any

import httpx

from nibble.config.models import Model
from nibble.config.settings import Settings
from nibble.core.endings import last_line
from nibble.core.errors import ConfigError, NibbleError
from nibble.trainer.inference.vllm.command import QUIET, SUPPORTED, adapter_slots, weights_needing_plugin
from nibble.trainer.placement.plan import Plan
from nibble.trainer.placement.vllm_command import find_command

_SECONDS = 120.0


def supported_version(s: Settings, plan: Plan, model: Model, adapters: Sequence[str] = ()) -> str:
    """Returns the version of the run's `vllm` command, or of the first of `placement.servers`.

    Raises `ConfigError` if a version is unsupported, or a server does not answer or lacks a needed option.
    """
    if not s.placement.servers:
        try:
            return _require_supported(_command_version(find_command(s.placement.vllm) or "vllm"))
        except NibbleError as error:
            raise ConfigError(f"placement.vllm: {error}") from None
    versions, problems = [], []
    for number, address in enumerate(s.placement.servers, 1):  # an address may hold a password
        try:
            versions.append(_server_version(address, s, plan, model, adapters))
        except NibbleError as error:
            problems.append(f"placement.servers: server {number} {error}")
    if problems:
        raise ConfigError(problems)
    return versions[0]


def _require_supported(version: str) -> str:
    if not version.startswith(f"{SUPPORTED}."):
        raise NibbleError(f"is vLLM {version}, and nibble needs {SUPPORTED}; install vllm=={SUPPORTED}.*")
    return version


def _command_version(command: str) -> str:
    try:
        done = subprocess.run(
            [command, "--version"], capture_output=True, text=True, timeout=_SECONDS, env=os.environ | QUIET
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NibbleError(f"{command} does not run ({error}); install vLLM again") from None
    if found := re.search(r"^\d+\.\d+\S*$", done.stdout, re.MULTILINE):
        return found[0]
    raise NibbleError(f"`{command} --version` gives no version ({last_line(done.stderr)}); install vLLM again")


def _server_version(address: str, s: Settings, plan: Plan, model: Model, adapters: Sequence[str] = ()) -> str:
    try:
        with httpx.Client(base_url=address, timeout=_SECONDS, trust_env=False) as client:
            version = _require_supported(client.get("/version").raise_for_status().json()["version"])
            info = client.get("/server_info", params={"config_format": "json"})
            tokens = client.post("/inference/v1/generate", json={})
    except (httpx.HTTPError, ValueError, KeyError) as error:
        raise NibbleError(f"does not answer as vLLM ({type(error).__name__}); start it, and leave /v1 out") from None
    if info.status_code != httpx.codes.OK:
        raise NibbleError("has no weight routes; start it with VLLM_SERVER_DEV_MODE=1")
    config: dict[str, Any] = info.json()["vllm_config"]
    on_cpu = config["device_config"]["device"] == "cpu"
    if plan.transfer != "adapters" and (lost := weights_needing_plugin(model, on_cpu)):
        raise NibbleError(f"cannot update {lost}, which needs nibble's plugin; let nibble start it")
    lora, slots = config.get("lora_config") or {}, adapter_slots(s, adapters)
    needs = {
        "--tokens-only": tokens.status_code != httpx.codes.FORBIDDEN,
        "--logprobs-mode processed_logprobs": config["model_config"]["logprobs_mode"] == "processed_logprobs",
        "a larger --max-model-len": config["model_config"]["max_model_len"] > s.sampling.max_new_tokens,
        f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, --max-loras {slots} and a --max-lora-rank of "
        f"{s.lora.rank} or more": plan.transfer != "adapters"
        or (
            bool(info.json()["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"))
            and lora.get("max_loras", 0) >= slots
            and lora.get("max_lora_rank", 0) >= (s.lora.rank or 0)
        ),
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise NibbleError(f"must be started with {' and '.join(missing)}")
    return version
