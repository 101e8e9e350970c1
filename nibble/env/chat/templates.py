"""Renders a conversation through a model's chat template, one turn at a time.

What the model wrote is never rendered again. A template may drop earlier thoughts, and text may encode to other
tokens than were sampled; either would train a token in a context that it was not sampled in.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from nibble.env.datasets.rows import Messages
from nibble.env.tools import Call, read_calls

Schemas = Sequence[dict[str, Any]]

_MARK = "qzjx0917"  # stands for the model's turn; any tokenizer and template pass it through
_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write <tool_call>{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}</tool_call> and wait \
for its result."""


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def render_prompt(self, messages: Messages, tools: Schemas) -> str:
        if any(m["role"] == "tool" or m.get("tool_calls") for m in messages) and not self._knows_tools:
            messages = list(map(_as_plain_text, messages))
        if not tools or self._knows_tools:
            return self._render(messages, tools=list(tools) or None)
        schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        instructions = _INSTRUCTIONS.format(tools=schemas)
        first, *rest = messages
        if first["role"] != "system" and self._knows_system:
            return self._render([{"role": "system", "content": instructions}, *messages])
        return self._render([first | {"content": f"{first['content']}\n\n{instructions}"}, *rest])

    def render_reply(self, messages: Messages) -> str:
        """Renders tool or user messages as the text between the end of the model's turn and the start of its next.

        Raises ValueError if the chat template leaves out the model's earlier turns.
        """
        escaped = [message | {"content": self._escape(str(message.get("content") or ""))} for message in messages]
        if any(message["role"] == "tool" for message in escaped) and not self._knows_tools:
            results = "\n".join(f"<tool_response>{message['content']}</tool_response>" for message in escaped)
            escaped = [{"role": "user", "content": results}]
        before = [{"role": "user", "content": "."}, {"role": "assistant", "content": _MARK}]
        _, mark, after = self._render([*before, *escaped]).partition(_MARK)
        if not mark:
            raise ValueError("the chat template leaves out the model's earlier turns")
        return after

    def _escape(self, text: str) -> str:
        """Breaks up special tokens in `text`, so that a tool's output cannot end its turn and forge the next one."""
        text = text.encode(errors="replace").decode()
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    def _render(self, messages: Messages, **options: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        return text

    def _render_or_empty(self, messages: Messages, **options: Any) -> str:
        try:
            return self._render(messages, **options)
        except Exception:  # noqa: BLE001 - a template refuses what it does not know in its own way
            return ""

    @cached_property
    def _knows_system(self) -> bool:
        return _MARK in self._render_or_empty([{"role": "system", "content": _MARK}, {"role": "user", "content": "."}])

    @cached_property
    def _knows_tools(self) -> bool:
        """Whether the template shows tools and their results, and writes calls in a form that nibble can read."""
        parameters = {"type": "object", "properties": {"a": {"type": "integer"}}}
        tool = {"type": "function", "function": {"name": _MARK, "description": ".", "parameters": parameters}}
        call = {"type": "function", "function": {"name": _MARK, "arguments": {"a": 1}}}
        asked: Messages = [{"role": "user", "content": "."}]
        called: Messages = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        text = self._render_or_empty([*asked, *called, {"role": "tool", "content": _MARK[::-1]}])
        pieces = (piece for part in self._special.split(text) for piece in (part, f"<tool_call>{part}"))
        readable = any(Call(_MARK, {"a": 1}) in read_calls(piece, [_MARK]) for piece in pieces)
        return readable and _MARK[::-1] in text and _MARK in self._render_or_empty(asked, tools=[tool])


def _as_plain_text(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message with its tool calls or tool result as plain text, for a template that would drop them."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ())
    text = (message.get("content") or "") + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return {"role": message["role"], "content": text}
