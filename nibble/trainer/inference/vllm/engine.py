"""Answers and weight updates on one vLLM server, in tokens. The routes are those of vLLM 0.32."""

import asyncio
import contextlib
import re
import uuid
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nibble.trainer import messages as m
from nibble.trainer.inference.vllm.command import needs_plugin
from nibble.trainer.inference.vllm.server import VllmServer
from nibble.trainer.placement.memory import MOST_RUNNING

_GENERATE = "/inference/v1/generate"  # /v1/completions does not say which weights drew each token
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:(?:prompt|generation)_tokens_total|kv_cache_usage_perc)\b.*", re.MULTILINE)
_NOT_A_NUMBER = -9999.0  # as vLLM writes a log-probability that is not finite


class VllmEngine:
    def __init__(self, server: VllmServer, setup: m.WorkerSetup) -> None:
        self._server, self._setup = server, setup
        self.version = m.UNKNOWN  # until the learner's first weights arrive
        self._name = uuid.uuid4().hex[:12]  # in salts and adapters' names, since another run may use the server
        self._slots = asyncio.Semaphore(2 * MOST_RUNNING[bool(setup.gpus)])
        self._adapters: Counter[int] = Counter()  # that are loaded, by version, with the answers that use each
        self._ahead = {"priority": -1} if server.own else {}  # puts a request before those that wait
        self._ipc_open = self._aborting = False

    async def begin(self) -> None:
        if not self._server.own:
            await self._server.order("/abort_requests", {})
            await self._server.order("/resume")
        await self._server.order("/update_weight_version", {"new_version": str(self.version)})

    async def answer(self, request: m.GenerationRequest, index: int) -> m.Answer:
        """Each answer is a request of its own, with its own seed. vLLM's prefix cache shares their prompt."""
        sampling, stops = self._setup.settings.sampling, self._setup.stop_tokens
        # Every value is sent, or the server's defaults would fill it in.
        parameters = {
            "max_tokens": request.limit or sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            # Another's server may be one that a seed kills; see `serve_arguments`.
            "seed": int(np.random.default_rng(request.seeds[index]).integers(2**63)) if self._server.own else None,
            "logprobs": 0,
            "ignore_eos": True,  # the tokenizer's whole list stands in for it
            "stop_token_ids": [] if sampling.ignore_eos else sorted(stops),
        }
        async with contextlib.nullcontext() if request.urgent else self._slots:
            if self._aborting:
                return _empty(request.group, index)
            version, adapted = self.version, self.version in self._adapters
            if adapted:
                self._adapters[version] += 1
            body = self._body(request.prompt, parameters, shared=self._setup.settings.cache.share_prompts)
            reply = await self._server.ask(_GENERATE, body | (self._ahead if request.urgent else {}))
            if adapted:
                self._adapters[version] -= 1
        if not reply.is_success:
            return _empty(request.group, index, f"vLLM answered {reply.status_code}: {reply.text[:500]}")
        return self._read(request.group, index, reply.json()["choices"][0], version)

    def _read(self, group: int, index: int, choice: dict[str, Any], began: int) -> m.Answer:
        tokens = np.array(choice["token_ids"] or [], np.int32)
        logprobs = np.array([each["logprob"] for each in (choice["logprobs"] or {}).get("content") or []], np.float32)
        versions = np.full(len(tokens), began, np.int32)
        if self._setup.plan.transfer != "adapters":  # where an answer keeps the adapter that it began with
            for span in choice["weight_versions"] or ():
                versions[span["start"] : span["end"]] = int(span["version"])
        error = None
        if (logprobs <= _NOT_A_NUMBER).any():
            error = "the model's logits are not finite"
        elif choice["finish_reason"] not in ("stop", "length") and not self._aborting:
            error = f"vLLM ended the answer with {choice['finish_reason']!r}"
        kept = tuple(np.array(ids, np.int32) for ids in choice.get("sampling_mask") or ()) or None
        if self._setup.settings.sampling.top_p < 1 and len(kept or ()) != len(tokens):
            error = error or "vLLM did not say which tokens top_p kept"
        return m.Answer(group, index, tokens, logprobs, versions, choice["finish_reason"] == "stop", kept, error)

    async def work_done(self) -> object:
        """Returns a value that changes whenever the server computes a token. A frozen one still answers `/health`."""
        counters = _TOKEN_COUNTERS.findall(await self._server.metrics())
        return counters or object()  # a server that keeps no statistics cannot be told from a busy one

    async def probe(self) -> m.Floats:
        """The log-probabilities of the fixed sequence after its first token, with nothing cached."""
        tokens = self._setup.probe
        if self._setup.plan.transfer == "adapters":  # with one, vLLM's CPU build dies of `prompt_logprobs`
            found = await asyncio.gather(*(self._next(tokens[:n], int(tokens[n])) for n in range(1, len(tokens))))
            return np.array(found, np.float32)
        reply = await self._urgently(tokens, prompt_logprobs=0)
        rows = zip(tokens[1:], reply["prompt_logprobs"][1:], strict=True)
        return np.array([row[str(token)]["logprob"] for token, row in rows], np.float32)

    async def _next(self, context: m.Ints, token: int) -> float:
        # The sampled token takes the first place in the list, so a second id makes room for this one.
        reply = await self._urgently(context, logprobs=2, logprob_token_ids=[token, 0 if token else 1])
        listed = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return float(next(each["logprob"] for each in listed if each["token_id"] == token))

    async def _urgently(self, tokens: m.Ints, **parameters: object) -> Any:
        body = self._body(tokens, {"max_tokens": 1, "temperature": 1.0, **parameters}, shared=False)
        return (await self._server.order(_GENERATE, body | self._ahead)).json()

    async def abort(self) -> None:
        """Every answer under way returns with what it has."""
        self._aborting = True
        await self._server.order("/abort_requests", {})

    def go_on(self) -> None:
        self._aborting = False

    async def load(self, version: int, weights: m.Weights) -> None:
        if self._setup.plan.transfer == "adapters":
            await self._load_adapter(version, weights)
            return
        order, keep = self._server.order, self._setup.settings.cache.keep_on_update
        await order("/pause", mode="keep", clear_cache=str(not keep).lower())
        if isinstance(weights, Path):
            await order("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}})
            if needs_plugin(self._setup) and self._setup.model.shape.tied and not self._setup.gpus:
                await order("/collective_rpc", {"method": "pack_head"})
        else:
            assert weights is not None
            await self._receive(weights)
        await order("/update_weight_version", {"new_version": str(version)})
        self.version = version
        await order("/resume")

    async def _receive(self, weights: m.Handles | m.Broadcast) -> None:
        order, info = self._server.order, asdict(weights.layout)
        if isinstance(weights, m.Handles):
            info["ipc_handles_pickled"] = weights.pickled
            if not self._ipc_open:
                self._ipc_open = True
                await order("/init_weight_transfer_engine", {"init_info": {"packed": False}})
        elif weights.rendezvous:
            await order("/shutdown_weight_transfer_engine")
            await order("/init_weight_transfer_engine", {"init_info": asdict(weights.rendezvous) | {"packed": False}})
        await order("/start_weight_update")
        await order("/update_weights", {"update_info": info})
        await order("/finish_weight_update", {})

    async def _load_adapter(self, version: int, folder: m.Weights) -> None:
        """Each version has a name of its own, so no cached prefix can outlive its adapter."""
        adapter = {"lora_name": f"{self._name}-{version}", "lora_path": str(folder)}
        await self._server.order("/v1/load_lora_adapter", adapter)
        self._adapters[version], self.version = 0, version
        for old in [old for old, users in self._adapters.items() if old != version and not users]:
            del self._adapters[old]
            await self._server.order("/v1/unload_lora_adapter", {"lora_name": f"{self._name}-{old}"})

    def _body(self, tokens: m.Ints, parameters: dict[str, Any], *, shared: bool) -> dict[str, Any]:
        name, masked = f"{self._name}-{self.version}", self._setup.settings.sampling.top_p < 1
        return {
            "token_ids": tokens.tolist(),
            # vLLM returns the tokens that top_p kept only to a request with a top_k, and this one drops none.
            "sampling_params": parameters | {"top_k": self._setup.model.shape.vocabulary if masked else 0},
            "cache_salt": name if shared else uuid.uuid4().hex,  # no prefix from older weights is reused
            "model": name if self.version in self._adapters else None,
        }


def _empty(group: int, index: int, error: str | None = None) -> m.Answer:
    nothing = np.zeros(0, np.int32)
    return m.Answer(group, index, nothing, np.zeros(0, np.float32), nothing, complete=False, error=error)
