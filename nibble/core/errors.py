"""Defines the errors that users catch. Each message names the cause and the fix."""

import re
from collections.abc import Iterable


class NibbleError(Exception):
    """A problem that the user can act on. The command line prints it with no traceback."""


class ConfigError(NibbleError, ValueError):
    """The settings are invalid. `problems` has a line for each mistake, as `dotted.field: cause; fix`."""

    def __init__(self, problems: str | Iterable[str]) -> None:
        self.problems = (problems,) if isinstance(problems, str) else tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  ".join([f"{len(self.problems)} problems with the settings:", *self.problems])


class RunError(NibbleError, RuntimeError):
    """A training run failed. Its ledger holds the reason too."""


class LedgerError(NibbleError):
    """A ledger cannot be written, read or published."""


class SandboxError(Exception):
    """Raise this from a reward to say that the environment failed, not the model."""


class SetupError(NibbleError, SandboxError):
    """A sandbox, judge or package cannot work until someone installs or configures it."""


class ModelTimeoutError(Exception):
    """Raise this from a reward or tool when the model's own action ran too long in a healthy environment."""


class ModelCrashError(Exception):
    """Raise this from a reward or tool when the model's own action killed its environment or filled its memory."""


class ModelError(NibbleError):
    """The model cannot be loaded or trained. The message names the cause and the fix."""


class DatasetError(NibbleError):
    """A dataset or another input file cannot be used. The message names the row, the cause and the fix."""


# A traceback shows the name that a program should catch.
for _public in (NibbleError, ConfigError, RunError, LedgerError, SandboxError, ModelTimeoutError, ModelCrashError):
    _public.__module__ = "nibble"


def public_names(text: str) -> str:
    """Strips module paths from nibble's exception names in a traceback, since those paths change between releases."""
    return re.sub(r"^nibble\.(?:\w+\.)*(?=\w+Error\b)", "", text, flags=re.MULTILINE)
