"""What sandboxes and judges share: each can be tried before a run, wherever in the user's code it is kept."""

import importlib.util
from typing import Any

from nibble.core.errors import SetupError

shipped: list["Service"] = []  # those that this process was sent


class Service:
    concurrency: int | None = None  # the most calls at once, across all grader processes
    seconds: float  # the longest that one call takes

    def check(self) -> list[str]:
        """Raises `SetupError` if it cannot work. Gives warnings."""
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        shipped.append(self)


def require_http() -> None:
    if importlib.util.find_spec("httpx") is None:
        raise SetupError('a judge or a remote sandbox needs httpx; run pip install ".[train]" in the clone')
