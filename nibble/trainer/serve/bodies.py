"""Defines and parses the bodies of the server's requests, and the error with which a request is refused."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nibble.env.datasets.rows import Messages

T = TypeVar("T", bound=BaseModel)


class RefusedError(Exception):
    """Refuses a client's request, with an HTTP status and an error code in OpenAI's format."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "code": self.code, "param": None}}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Function(_Body):
    model_config = ConfigDict(extra="allow")
    name: str


class _Tool(_Body):
    type: Literal["function"]
    function: _Function


class Completion(_Body):
    """The body of `/v1/chat/completions`. A parameter that nibble cannot honour may only have its neutral value."""

    model: str
    messages: list[dict[str, Any]] = Field(min_length=1)
    n: int = Field(default=1, ge=1, le=128)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=16)] | str = []
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool] = {}
    logprobs: bool = False
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    top_logprobs: Literal[0] = 0
    frequency_penalty: float = Field(default=0, ge=0, le=0)
    presence_penalty: float = Field(default=0, ge=0, le=0)
    response_format: dict[Literal["type"], Literal["text"]] = {}
    service_tier: Literal["auto", "default"] = "auto"
    user: str = ""  # this and the rest say nothing about the answer
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, str] = {}
    store: bool = False

    @property
    def stops(self) -> list[str]:
        return [self.stop] * bool(self.stop) if isinstance(self.stop, str) else self.stop

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [tool.model_dump() for tool in self.tools if self.tool_choice == "auto"]

    def conversation(self) -> Messages:
        """Returns the messages as chat templates take them: content as text, and a call's arguments as an object.

        Raises `RefusedError` if a message is malformed.
        """
        try:
            return list(map(_for_template, self.messages))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"one has no {error}" if isinstance(error, KeyError) else str(error)
            raise RefusedError(400, "invalid_value", f"messages: {cause}; give each a role and text") from None


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content") or ""
    if message["role"] not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"the role {message['role']!r:.40} is unknown")
    plain = {
        "role": message["role"].replace("developer", "system"),
        "content": content if isinstance(content, str) else "".join(part["text"] for part in content),
    }
    calls = [
        {"type": "function", "function": {"name": asked["name"], "arguments": json.loads(asked["arguments"] or "{}")}}
        for asked in (call["function"] for call in message.get("tool_calls") or ())
    ]
    return plain | ({"tool_calls": calls} if calls else {})


class Scored(_Body):
    """A rollout that a client posts. `responses` has each turn's response id, with `:INDEX` for a later choice."""

    responses: list[str] = Field(default=[], max_length=1000)
    reward: float | dict[str, Any] | None = None
    outcome: str | None = None
    fault: str | None = None
    error: str | None = None
    reference: Any = None


class Training(_Body):
    groups: list[Annotated[list[Scored], Field(min_length=1)]] = Field(min_length=1)
    steps: int | None = Field(default=None, ge=1)
    wait: bool = True


def parse(kind: type[T], data: bytes) -> T:
    """Returns the JSON body `data` as a `kind`, or raises `RefusedError`. As for OpenAI, null means the default."""
    try:
        given = json.loads(data)
        return kind.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as invalid:
        first = invalid.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = "it is not supported; leave it out" if first["type"] == "extra_forbidden" else first["msg"]
        raise RefusedError(400, "invalid_value", f"{place:.200}: {cause}") from None
    except (ValueError, AttributeError, RecursionError):
        raise RefusedError(400, "invalid_json", "the body is not a JSON object") from None
