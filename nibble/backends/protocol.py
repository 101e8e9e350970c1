"""What a trainer's process tells the user's: `Refused`; or `Started`, any number of `Said`, and `Ended`.

It receives one `Job`. SIGTERM, or a closed connection, asks it to stop at a checkpoint; a second SIGTERM, at once.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Refused:
    """The job cannot run, and nothing was created."""

    problems: tuple[str, ...]


@dataclass(frozen=True)
class Started:
    """The ledger is open."""

    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Said:
    """A warning or an alarm, which the user should see whether or not they watch."""

    line: str


@dataclass(frozen=True)
class Ended:
    status: Literal["finished", "stopped", "failed"]
    reason: str | None = None
    early: bool = False  # it stopped although nobody asked
