"""Posts scored groups to `nibble serve`. It needs only the standard library."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nibble.core.errors import NibbleError

Groups = Sequence[Sequence[Mapping[str, Any]]]


class Client:
    """Posts rewards to `nibble serve`, for answers that were sampled from it with any OpenAI client.

    A rollout is a dict with `responses` (an id for each turn, as `ID` or `ID:CHOICE`) and a `reward`, or an
    `outcome` and an `error` if it failed. A refused request raises `NibbleError` and changes nothing.
    """

    def __init__(self, base_url: str = "http://127.0.0.1:8000/v1", token: str | None = None) -> None:
        self._base, self._token = str(base_url).rstrip("/"), token or os.environ.get("NIBBLE_TOKEN")

    def train(
        self, groups: Groups, *, steps: int | None = None, on_step: Callable[[dict[str, Any]], None] | None = None
    ) -> dict[str, Any]:
        """Trains one update on `groups`, each a list of rollouts, and returns its metrics once it has ended.

        `steps` is the number of gradient steps, by default `batch.minibatches`, and `on_step` gets the metrics of each.
        Raises `NibbleError` if the server refuses the request or cannot be reached, or if the update fails.
        """
        with self._open("/train", {"groups": groups, "steps": steps}) as reply:
            for line in map(json.loads, reply):
                if line.get("status") == "failed":
                    raise NibbleError(f"the update failed: {line['error']}")
                if "status" in line:
                    return dict(line)
                if on_step:
                    on_step(line)
            raise NibbleError(
                f"the server hung up before the update ended; ask for the job {reply.headers['x-job-id']}"
            )

    def submit(self, groups: Groups, *, steps: int | None = None) -> str:
        """Queues an update as `train` does, and returns its job id without waiting."""
        with self._open("/train", {"groups": groups, "steps": steps, "wait": False}) as reply:
            return str(json.load(reply)["id"])

    def job(self, id: str) -> dict[str, Any]:
        """Returns a job's `status` (`queued`, `running`, `done` or `failed`) and its `lines` of progress so far."""
        with self._open(f"/train/{id}", None) as reply:
            return dict(json.load(reply))

    def _open(self, route: str, body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        data = None if body is None else json.dumps(body, default=float).encode()
        try:
            return urllib.request.urlopen(urllib.request.Request(self._base + route, data, headers))
        except urllib.error.HTTPError as error:
            with error:
                text = error.read().decode(errors="replace")
            message = json.loads(text)["error"]["message"] if text.startswith('{"error"') else text[:200]
            raise NibbleError(f"the server answered {error.code}: {message}") from None
        except OSError as error:
            cause = getattr(error, "reason", error)
            raise NibbleError(
                f"no answer from {self._base} ({cause}); start `nibble serve`, or give its address"
            ) from None
