"""Answers `/v1/chat/completions`, whole or as a stream, in OpenAI's shapes."""

import asyncio
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from nibble.config.settings import Settings
from nibble.core.errors import NibbleError
from nibble.env.chat.tokenizer import Tokenizer
from nibble.env.tools import read_calls
from nibble.trainer.messages import Answer, GenerationRequest
from nibble.trainer.serve.bodies import Completion, RefusedError
from nibble.trainer.serve.generator import Asking, Generator
from nibble.trainer.serve.policies import Policy
from nibble.trainer.serve.responses import Responses, ServedAnswer

_COLDEST = 1e-5  # stands for a temperature of 0
_numbers = itertools.count()


class Reply:
    def __init__(self, body: Completion, policy: Policy, tokenizer: Tokenizer, settings: Settings) -> None:
        """Raises `RefusedError`, and starts nothing."""
        self._body, self._policy, self._tokenizer, self._messages = body, policy, tokenizer, body.conversation()
        self._id, self._created = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())
        try:
            prompt = tokenizer.encode(self._messages, "messages", body.schemas)
        except NibbleError as error:
            raise RefusedError(400, "invalid_value", str(error)) from None
        asked, usual = body.max_completion_tokens or body.max_tokens, settings.sampling
        room = policy.most_tokens - len(prompt)
        if room < (asked or 1) or not len(prompt):
            told = f"the messages have {len(prompt):,} tokens and the answer may have {asked or 1:,}"
            raise RefusedError(
                400, "context_length_exceeded", f"{told}, but the limit is {policy.most_tokens:,} in all"
            )
        heat = (
            max(_COLDEST, usual.temperature if body.temperature is None else body.temperature),
            body.top_p or usual.top_p,
        )
        self._on_policy, number = heat == (usual.temperature, usual.top_p), next(_numbers)
        stream = (settings.seed, policy.engine.version, number) if body.seed is None else (body.seed % 2**64,)
        seeds = tuple((*stream, index) for index in range(body.n))
        self._request = GenerationRequest(number, prompt, seeds, asked or min(room, usual.max_new_tokens), heat)
        self._tokens = 0

    async def answers(self, generator: Generator, responses: Responses) -> AsyncIterator[tuple[Answer, bool]]:
        """Each with whether it is finished. If this is given up, so are they."""
        loop = asyncio.get_running_loop()
        heard: asyncio.Queue[tuple[Answer, bool]] = asyncio.Queue()

        def hear(answer: Answer, finished: bool) -> None:
            if finished:
                name, text = f"{self._id}:{answer.index}", self._text(answer, finished)
                served = ServedAnswer(
                    name, self._policy.name, self._messages, self._request.prompt, answer, text, time.time()
                )
                responses.add(served, "unfinished" if answer.error else None if self._on_policy else "off_policy")
            if not loop.is_closed():
                loop.call_soon_threadsafe(heard.put_nowait, (answer, finished))

        generator.ask(Asking(self._policy, self._request, self._body.stops, self._body.stream, hear))
        try:
            for _ in range(self._body.n):
                finished = False
                while not finished:
                    answer, finished = await heard.get()
                    if answer.error:
                        raise RefusedError(500, "engine_error", answer.error)
                    self._tokens += len(answer.tokens) * finished
                    yield answer, finished
        finally:
            generator.cancel(self._request.group)

    async def whole(self, answers: AsyncIterator[tuple[Answer, bool]]) -> dict[str, Any]:
        choices = []
        async for answer, _ in answers:
            message, reason = self._ending(answer)
            logprobs = self._logprobs(answer, 0)
            choices.append({"index": answer.index, "message": message, "finish_reason": reason, "logprobs": logprobs})
        return self._envelope("chat.completion", sorted(choices, key=lambda choice: choice["index"])) | self._usage()

    async def chunks(self, answers: AsyncIterator[tuple[Answer, bool]]) -> AsyncIterator[str]:
        said: dict[int, tuple[int, int]] = {}  # characters and tokens, by choice
        try:
            async for answer, finished in answers:
                message: dict[str, Any]
                message, reason = self._ending(answer) if finished else ({"content": self._text(answer, False)}, None)
                text, (characters, tokens) = message["content"] or "", said.get(answer.index, (0, 0))
                delta: dict[str, Any] = {"content": text[characters:]} | (
                    {} if answer.index in said else {"role": "assistant"}
                )
                calls: Any = message.get("tool_calls")
                if calls:
                    delta["tool_calls"] = [{**call, "index": n} for n, call in enumerate(calls)]
                said[answer.index] = max(characters, len(text)), len(answer.tokens)
                logprobs = self._logprobs(answer, tokens)
                choice = {"index": answer.index, "delta": delta, "finish_reason": reason, "logprobs": logprobs}
                yield _event(self._envelope("chat.completion.chunk", [choice]))
        except RefusedError as error:
            yield _event(error.body())
            return
        if self._body.stream_options.get("include_usage"):
            yield _event(self._envelope("chat.completion.chunk", []) | self._usage())
        yield "data: [DONE]\n\n"

    def _text(self, answer: Answer, finished: bool) -> str:
        """While it is unfinished, only what cannot be taken back: no half character, stop string or tool call."""
        text, stops = self._tokenizer.decode(answer.tokens), self._body.stops
        text = text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
        if finished:
            return text
        unsure = max(map(len, stops), default=1) - 1
        return "" if self._body.schemas else text.rstrip("\N{REPLACEMENT CHARACTER}")[: max(0, len(text) - unsure)]

    def _ending(self, answer: Answer) -> tuple[dict[str, Any], str]:
        text, names = self._text(answer, True), [schema["function"]["name"] for schema in self._body.schemas]
        calls = read_calls(text, names) if names and answer.complete else []
        if not calls or any(call.arguments is None for call in calls):  # a malformed call stays text
            return {"role": "assistant", "content": text}, "stop" if answer.complete else "length"
        functions = ({"name": call.name, "arguments": json.dumps(call.arguments)} for call in calls)
        listed = [{"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": each} for each in functions]
        before = text.partition("<tool_call>")[0] if "<tool_call>" in text else ""
        return {"role": "assistant", "content": before or None, "tool_calls": listed}, "tool_calls"

    def _logprobs(self, answer: Answer, first: int) -> dict[str, Any] | None:
        if not self._body.logprobs:
            return None
        pairs = zip(
            map(self._tokenizer.spell, answer.tokens[first:].tolist()), answer.logprobs[first:].tolist(), strict=True
        )
        return {"content": [{"token": text, "logprob": p, "bytes": None, "top_logprobs": []} for text, p in pairs]}

    def _envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._policy.name,
            "choices": choices,
        }

    def _usage(self) -> dict[str, Any]:
        prompt = len(self._request.prompt)
        return {
            "usage": {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}
        }


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
