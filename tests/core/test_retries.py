"""The retry policy, alone and through the webhook."""

import random
import subprocess
import sys
import time
from email.utils import formatdate

import pytest

from nibble.core.retries import RequestError, retrying
from nibble.detect.webhook import Webhook
from tests.servers import in_turn, serving


@pytest.fixture
def waits(monkeypatch):
    """The waits that were asked for. None of them is taken."""
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def fail_always(error, attempts=3, seconds=1000):
    @retrying(attempts, seconds)
    def send():
        raise error

    with pytest.raises(type(error)):
        send()


@pytest.mark.parametrize(("status", "retries"), [(None, 2), (429, 2), (503, 2), (400, 0), (404, 0)])
def test_only_a_temporary_failure_is_retried(status, retries, waits):
    fail_always(RequestError("failed", status))
    assert len(waits) == retries


def test_another_exception_is_not_retried(waits):
    fail_always(KeyError("bug"))
    assert waits == []


def test_retry_after_in_seconds_is_honoured(waits):
    fail_always(RequestError("failed", 429, "7"))
    assert waits == [7, 7]


def test_retry_after_as_a_date_is_honoured(waits):
    fail_always(RequestError("failed", 429, formatdate(time.time() + 500, usegmt=True)), attempts=2)
    assert waits == [pytest.approx(500, abs=30)]


def test_a_wait_past_the_time_limit_is_not_begun(waits):
    fail_always(RequestError("failed", 429, "3600"))
    assert waits == []


def test_the_backoff_doubles_up_to_a_minute(waits):
    fail_always(RequestError("failed", 503, "soon"), attempts=11)
    for wait, longest in zip(waits, [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60], strict=True):
        assert longest / 2 <= wait <= longest


def test_jitter_leaves_the_seeded_generator_alone(waits):
    before = random.getstate()
    fail_always(RequestError("failed"))
    assert random.getstate() == before


def test_the_webhook_honours_retry_after(waits):
    with serving(in_turn((429, {"Retry-After": "7"}, ""), {})) as server:
        hook = Webhook(server.url, "run", None, print)
        hook._deliver(b"{}")
        hook.close(30)
    assert waits == [7]


def test_the_client_imports_neither_httpx_nor_pydantic():
    script = "import sys, nibble; nibble.Client(); print(sorted({'httpx', 'pydantic'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
