"""Collects the reasons to end a run, and decides how it ended. A failure outranks every other reason."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Ended:
    """How a run ended, as the last entry in its ledger will say."""

    status: Literal["finished", "stopped", "failed"]
    reason: str | None = None
    early: bool = False  # it stopped although nobody asked it to


class Shutdown:
    """Holds requests to end a run. Its methods only set attributes, so a signal handler or thread may call them."""

    def __init__(self, stop_reason: str = "asked to stop") -> None:
        """`stop_reason` is what the seal says if the user asks the run to stop."""
        self._stop_reason = stop_reason
        self.hurried = False  # the user has asked twice, and so gives up the last checkpoint
        self.evaluates_last_weights = False  # otherwise a run that is ending starts no evaluation
        self._stop: Ended | None = None
        self._failure: Ended | None = None
        self._asked = False

    @property
    def ending(self) -> Ended | None:
        """How the run is going to end, or None while it has no reason to end before its last update."""
        return self._failure or self._stop

    def ask_to_stop(self) -> None:
        """Passes on the user's request to stop at a checkpoint. A second request stops without one."""
        self.hurried, self._asked = self._asked, True
        self.stop(self._stop_reason)

    def stop(self, reason: str, *, early: bool = False, evaluate: bool = False) -> None:
        """Asks the run to end after its current update. With `evaluate`, the last weights are evaluated first.

        `early` says that the user did not ask for this. The first `reason` stands, so a Ctrl-C does not hide an alarm
        that had already stopped the run.
        """
        self.evaluates_last_weights = evaluate and not self._failure
        self._stop = self._stop or Ended("stopped", reason, early)

    def fail(self, reason: str) -> Ended:
        """Ends the run as failed, whatever is asked later. Returns the first failure, which is the cause."""
        self.evaluates_last_weights = False
        self._failure = self._failure or Ended("failed", reason)
        return self._failure
