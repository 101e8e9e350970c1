"""What sandboxes and judges share: each can be tried before a run, wherever in the user's code it is kept."""

from typing import Any

from nibble.core.extras import require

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
    require("a judge or a remote sandbox", "train", "httpx")
