"""When to try an HTTP service again."""

import contextlib
import random
import time
from email.utils import parsedate_to_datetime

import httpx


def is_passing(reply: httpx.Response | None) -> bool:
    """Whether a failure may go away by itself. None is a request that got no reply."""
    return reply is None or reply.status_code >= 500 or reply.status_code in (408, 409, 425, 429)


def pause(attempt: int, reply: httpx.Response | None) -> float:
    """Seconds to wait after an attempt, counted from 0: what Retry-After asks for, or a growing pause."""
    asked = reply.headers.get("retry-after", "") if reply is not None else ""
    with contextlib.suppress(ValueError):
        return max(0.0, float(asked))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(asked).timestamp() - time.time())
    return float(0.25 * 2**attempt * random.SystemRandom().uniform(0.5, 1))
