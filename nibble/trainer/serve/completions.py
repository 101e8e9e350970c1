"""Answers `/v1/chat/completions`, whole or as a stream, in OpenAI's shapes."""

import asyncio
import itertools
import json
import time
import uuid
from bisect import bisect_left
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

from nibble.core.errors import NibbleError
from nibble.env.tools import read_calls
from nibble.trainer.messages import Answer, GenerationRequest, Ints
from nibble.trainer.orchestrator.engine_pool import PendingAnswer
from nibble.trainer.serve.bodies import Completion, RefusedError
from nibble.trainer.serve.job_queue import JobQueue
from nibble.trainer.serve.responses import CLIENT_GONE, ServedAnswer

_COLDEST = 1e-5  # stands for a temperature of 0
_numbers = itertools.count()


class Reply:
    """The reply to one request, with all of its choices."""

    def __init__(self, body: Completion, queue: JobQueue, most_tokens: int) -> None:
        """Tokenises and checks the request, but starts nothing.

        Raises `RefusedError` if its messages are invalid, or if prompt and answer would pass `most_tokens`.
        """
        self._body, self._queue, self._tokenizer, self._messages = body, queue, queue.run.tokenizer, body.conversation()
        self._id, self._created = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())
        try:
            prompt = self._tokenizer.encode(self._messages, "messages", body.schemas)
        except NibbleError as error:
            raise RefusedError(400, "invalid_value", str(error)) from None
        asked, usual = body.max_completion_tokens or body.max_tokens, queue.run.job.settings.sampling
        room = most_tokens - len(prompt)
        if room < (asked or 1) or not len(prompt):
            sizes = f"the messages have {len(prompt):,} tokens and the answer may have {asked or 1:,}"
            raise RefusedError(400, "context_length_exceeded", f"{sizes}, but the limit is {most_tokens:,} in all")
        self._request = request = GenerationRequest(
            id=0,
            prompt=prompt,
            seeds=(),
            max_new_tokens=asked or min(room, usual.max_new_tokens),
            temperature=max(_COLDEST, usual.temperature if body.temperature is None else body.temperature),
            top_p=body.top_p or usual.top_p,
            stream=body.stream or bool(body.stops),
            adapter=body.model if queue.run.job.adapters else None,
        )
        self._on_policy = (request.temperature, request.top_p) == (usual.temperature, usual.top_p)
        self._tokens = 0

    async def answers(self) -> AsyncIterator[tuple[Answer, bool]]:
        """Generates the request's choices, and yields (answer, whether it has ended). A stream gets partial ones too.

        Closing it early cancels the unfinished choices. Raises `RefusedError` if the server is stopping, or if an
        answer ends with an error.
        """
        self._queue.require_workers()
        body, run, versions = self._body, self._queue.run, self._queue.versions
        arrived: asyncio.Queue[tuple[Answer, bool]] = asyncio.Queue()
        checked, client_gone = [0] * body.n, False  # how many tokens of each choice were searched for stop strings

        def on_tokens(index: int, so_far: Answer) -> None:
            if self._ends_with_stop(so_far.tokens, checked[index]):
                run.engines.cancel(choices[index])
            elif body.stream:
                arrived.put_nowait((replace(so_far, index=index), False))
            checked[index] = len(so_far.tokens)

        def on_end(index: int, answer: Answer) -> None:
            answer = replace(self._cut_at_stop(answer), index=index, error=CLIENT_GONE if client_gone else answer.error)
            self._keep(versions.restamp(body.model, answer))
            arrived.put_nowait((answer, True))

        own_seed = run.job.settings.seed, self._queue.served_version(body.model), next(_numbers)
        seed = own_seed if body.seed is None else (body.seed % 2**64,)
        choices = [
            PendingAnswer(
                replace(self._request, seeds=((*seed, n),)), self, None, partial(on_tokens, n), partial(on_end, n)
            )
            for n in range(body.n)
        ]
        for choice in choices:
            run.engines.submit(choice)
        try:
            unfinished = body.n
            while unfinished:
                answer, finished = await arrived.get()
                if answer.error:
                    raise RefusedError(500, "engine_error", f"the answer was cut off: {answer.error}")
                self._tokens += len(answer.tokens) * finished
                unfinished -= finished
                yield answer, finished
        finally:
            client_gone = True
            for choice in choices:
                run.engines.cancel(choice)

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

    def _keep(self, answer: Answer) -> None:
        """Keeps a finished choice until the client scores it, or records at once that it cannot be trained on."""
        name, text = f"{self._id}:{answer.index}", self._text(answer, True)
        served = ServedAnswer(name, self._body.model, self._messages, self._request.prompt, answer, text, time.time())
        self._queue.responses.add(served, "unfinished" if answer.error else None if self._on_policy else "off_policy")

    def _ends_with_stop(self, tokens: Ints, checked: int) -> bool:
        """Returns whether a stop string is in the text of `tokens`, given that none is in the first `checked`."""
        if not (stops := self._body.stops):
            return False
        longest = max(len(stop.encode(errors="replace")) for stop in stops)
        text = self._tokenizer.decode(tokens[max(0, checked - longest) :])
        return any(stop in text for stop in stops)

    def _cut_at_stop(self, answer: Answer) -> Answer:
        """Returns the answer cut after the token that completes its first stop string, or unchanged if it has none."""
        if not self._ends_with_stop(answer.tokens, 0):
            return answer
        count = bisect_left(range(len(answer.tokens)), True, key=lambda n: self._ends_with_stop(answer.tokens[:n], 0))
        return replace(answer.first(count), complete=True)

    def _text(self, answer: Answer, finished: bool) -> str:
        """Returns a choice's text, up to its first stop string.

        Unless it is `finished`, an ending that may be half a character or the start of a stop string is held back. If
        the request has tools, all of it is held back, since it may be a tool call.
        """
        text, stops = self._tokenizer.decode(answer.tokens), self._body.stops
        text = text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
        if finished:
            return text
        unsure = max(map(len, stops), default=1) - 1
        return "" if self._body.schemas else text.rstrip("\N{REPLACEMENT CHARACTER}")[: max(0, len(text) - unsure)]

    def _ending(self, answer: Answer) -> tuple[dict[str, Any], str]:
        """Returns a finished choice's message, with any tool calls in it, and its `finish_reason`."""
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
            "model": self._body.model,
            "choices": choices,
        }

    def _usage(self) -> dict[str, Any]:
        prompt = len(self._request.prompt)
        return {
            "usage": {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}
        }


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
