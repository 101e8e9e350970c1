"""The one policy for retrying HTTP requests, used by the judge, the remote sandbox and the webhook."""

import contextlib
import random
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar, cast

import tenacity

_Send = TypeVar("_Send", bound=Callable[..., Any])

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 60.0  # seconds
_TEMPORARY = (408, 409, 425, 429)  # HTTP statuses that are worth a retry, as is every 5xx


class RequestError(Exception):
    """One attempt at a request failed. `status` is the HTTP error status, and None for any other failure."""

    def __init__(self, problem: str, status: int | None = None, retry_after: str | None = None) -> None:
        super().__init__(problem)
        self.temporary = status is None or status >= 500 or status in _TEMPORARY
        self.retry_after = retry_after or ""


def retrying(attempts: int, seconds: float) -> Callable[[_Send], _Send]:
    """Returns a decorator that calls a function, sync or async, again when it raises a temporary `RequestError`.

    The last error is raised after `attempts` calls, or if the next call would start over `seconds` after the first.
    """
    decorator = tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, RequestError) and error.temporary),
        wait=_seconds_to_wait,
        stop=tenacity.stop_after_attempt(attempts) | tenacity.stop_before_delay(seconds),
        reraise=True,
    )
    return cast("Callable[[_Send], _Send]", decorator)


def _seconds_to_wait(state: Any) -> float:
    """Returns the seconds that the failed request's Retry-After header asks for, or else a jittered backoff."""
    retry_after = state.outcome.exception().retry_after
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    backoff = tenacity.wait_exponential(_FIRST_WAIT, _LONGEST_WAIT)(state)
    return backoff * random.SystemRandom().uniform(0.5, 1)  # tenacity's own jitter would advance the user's seeded RNG
