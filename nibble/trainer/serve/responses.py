"""Keeps the exact tokens of each answer that was served, until a client scores it or it can no longer be used."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nibble.env.datasets.rows import Messages
from nibble.trainer.messages import Answer, Ints
from nibble.trainer.serve.bodies import RefusedError

_KEPT_SECONDS, _KEPT_TOKENS = 6 * 3600.0, 50_000_000
_REMEMBERED = 1_000_000  # ids that are gone, so that their refusal can say why


@dataclass(frozen=True)
class ServedAnswer:
    id: str
    policy: str
    messages: Messages
    prompt: Ints
    answer: Answer
    text: str
    time: float

    @property
    def version(self) -> int:
        return int(self.answer.versions[0])


def ledger_fields(turns: Sequence[ServedAnswer]) -> dict[str, Any]:
    """Of a rollout with these turns. The tokens are the model's own, without what it was told between them."""
    if not turns:
        return {}
    first, last = turns[0], turns[-1]
    extends = last.messages[: len(first.messages)] == first.messages
    whole = [*last.messages[len(first.messages) * extends :], {"role": "assistant", "content": last.text}]
    columns = {"token_ids": "tokens", "token_logprobs": "logprobs", "token_versions": "versions"}
    arrays = {name: np.concatenate([getattr(turn.answer, part) for turn in turns]) for name, part in columns.items()}
    return arrays | {
        "env": first.policy,
        "prompt": first.messages,
        "completion": first.text if len(turns) == 1 else whole,
        "completion_tokens": len(arrays["token_ids"]),
        "responses": [turn.id for turn in turns],
    }


class Responses:
    def __init__(self, unscored: Callable[[ServedAnswer, str], None]) -> None:
        """`unscored` gets each answer that is given up, with the reason."""
        self.mutex = threading.RLock()
        self._unscored = unscored
        self._kept: OrderedDict[str, ServedAnswer] = OrderedDict()
        self._gone: OrderedDict[str, str] = OrderedDict()
        self._tokens = 0

    def add(self, served: ServedAnswer, unusable: str | None) -> None:
        with self.mutex:
            self._kept[served.id] = served
            self._tokens += len(served.prompt) + len(served.answer.tokens)
            if unusable:
                self.give_up([served], unusable)
            while self._kept and (
                self._tokens > _KEPT_TOKENS or next(iter(self._kept.values())).time < time.time() - _KEPT_SECONDS
            ):
                self.give_up([next(iter(self._kept.values()))], "expired")

    def find(self, name: str) -> ServedAnswer:
        key = name if ":" in name else f"{name}:0"
        if served := self._kept.get(key):
            return served
        if key not in self._gone:
            raise RefusedError(
                404, "unknown_response", f"no response has the id {name!r:.80}; give one from this server"
            )
        status, told = _GONE[self._gone[key]]
        raise RefusedError(status, f"response_{self._gone[key]}", f"the response {name} {told}")

    def take(self, turns: Iterable[ServedAnswer], why: str = "used") -> None:
        for served in turns:
            del self._kept[served.id]
            self._tokens -= len(served.prompt) + len(served.answer.tokens)
            self._gone[served.id] = why
        while len(self._gone) > _REMEMBERED:
            self._gone.popitem(last=False)

    def give_up(self, turns: Sequence[ServedAnswer], why: str) -> None:
        self.take(turns, why)
        for served in turns:
            self._unscored(served, why)

    def give_up_all(self, why: str, chosen: Callable[[ServedAnswer], bool] = lambda _: True) -> None:
        with self.mutex:
            self.give_up([served for served in self._kept.values() if chosen(served)], why)


_GONE = {
    "used": (409, "has been scored already; each counts once"),
    "stale": (409, "is older than schedule.max_staleness allows; sample again"),
    "expired": (410, "waited too long for its score; sample again"),
    "unfinished": (409, "was never finished; post that rollout with an outcome and no responses"),
    "off_policy": (409, "was sampled with another temperature or top_p than the server trains at; leave those out"),
    "stopped": (409, "was given up, since the server is stopping"),
}
