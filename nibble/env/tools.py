"""Turns plain Python functions into tools: builds their schemas, and parses and checks a model's calls to them."""

import difflib
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from nibble.env.rewards.loading import RewardError, load_named

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FORMAT = 'write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: Mapping[str, Any] | None = None
    problem: str | None = None  # why it is malformed, in words for the model


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    schema: dict[str, Any]  # in OpenAI's layout, which chat templates take

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def load_tools(sources: object) -> tuple[Tool, ...]:
    if not isinstance(sources, list | tuple):
        raise RewardError(f"got {sources!r:.60}; give a list of functions")
    tools = tuple(_load(load_named(source) if isinstance(source, str) else source) for source in sources)
    names = [tool.name for tool in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise RewardError(f"two tools are called {twice[0]!r}; rename one")
    return tools


def _load(function: Any) -> Tool:
    inner = getattr(function, "func", function)
    name = getattr(inner, "__name__", type(inner).__name__)
    if not callable(function) or inspect.isclass(function) or not name.isidentifier():
        raise RewardError(f"{function!r:.60} is not a named function; the model calls a tool by its name")
    try:
        parameters = arguments_model(function).model_json_schema()
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RewardError(f"the parameters of {name} cannot be given as JSON ({cause}); use plain types") from None
    for described in (parameters, *parameters["properties"].values()):
        described.pop("title", None)
    parameters.pop("additionalProperties", None)
    described = {"name": name, "description": inspect.getdoc(inner) or "", "parameters": parameters}
    return Tool(function, {"type": "function", "function": described})


def arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for number, p in enumerate(inspect.signature(function, eval_str=True).parameters.values()):
        if p.kind is p.POSITIONAL_ONLY:
            raise TypeError(f"{p.name} cannot be passed by name")
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in getattr(function, "keywords", {}):
            default = Field(... if p.default is p.empty else p.default, alias=p.name)  # any name is a fine alias
            fields[f"field{number}"] = Any if p.annotation is p.empty else p.annotation, default
    return create_model("arguments", __config__=ConfigDict(extra="forbid"), **fields)


def check_arguments(model: type[BaseModel], arguments: Mapping[str, Any]) -> dict[str, Any] | str:
    """Returns a tool call's arguments converted to the tool's types, or a string that says what is wrong with them.

    `model` describes the tool's parameters, and comes from `arguments_model`.
    """
    try:
        checked = model.model_validate(arguments)
    except ValidationError as error:
        return "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
    return {str(model.model_fields[name].alias): getattr(checked, name) for name in checked.model_fields_set}


def read_calls(text: str, names: Sequence[str]) -> list[Call]:
    """Parses the tool calls in a model's turn: `<tool_call>` tags as in Qwen, or one bare object as in Llama 3.

    A call that is malformed, or is to a tool that is not in `names`, is returned with its `problem` set.
    """
    said = text.rpartition("</think>")[2].strip().removeprefix("<|python_tag|>")
    bodies = _TAGGED.findall(said) or (
        [said] if re.match(r'\{\s*"name"\s*:.*"(parameters|arguments)"', said, re.DOTALL) else []
    )
    return [_read_call(body, names) for body in bodies]


def _read_call(body: str, names: Sequence[str]) -> Call:
    try:
        call = json.loads(body)
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError
    except (ValueError, TypeError, KeyError, RecursionError):
        return Call(problem=f"that is not a tool call; {_FORMAT}")
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        return Call(problem=f"there is no tool {name!r:.60}; use {close[0] if close else ', '.join(names)}")
    return Call(name, arguments)
