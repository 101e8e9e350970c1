"""Defines an environment: the reward, tools and game that apply to one dataset's prompts."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nibble.env.datasets.rows import Row
from nibble.env.rewards.loading import NamedParameters, Reward, RewardError, has_reference, load_named
from nibble.env.tools import Tool


@dataclass(frozen=True)
class Game:
    """A multi-turn environment. `make` creates an object with `reset` and `step` methods for each rollout."""

    make: Callable[[], Any]

    @classmethod
    def load(cls, source: object) -> "Game":
        make = load_named(source) if isinstance(source, str) else source
        kind = getattr(make, "func", make)
        if not callable(make) or (hasattr(kind, "step") and not inspect.isclass(kind)):
            raise RewardError(
                f"got {make!r:.60}; give the class itself, since each rollout gets an instance of its own"
            )
        if inspect.isclass(kind) and (missing := [name for name in ("reset", "step") if not hasattr(kind, name)]):
            raise RewardError(f"{kind.__name__} has no method {missing[0]}; see docs/agents.md")
        return cls(make)

    def unmet(self, rows: Sequence[Row]) -> str | None:
        kind: Any = getattr(self.make, "func", self.make)
        if not inspect.isfunction(reset := inspect.getattr_static(kind, "reset", None)):
            return None  # it is tried before training instead
        return NamedParameters.of(list(inspect.signature(reset).parameters.values())[1:], []).unmet(rows, "reset")


@dataclass(frozen=True)
class Environment:
    reward: Reward | None = None
    tools: tuple[Tool, ...] = ()
    game: Game | None = None

    def code(self) -> dict[str, object]:
        """Returns the user's code for the run's fingerprint, under the keys `reward`, `tools` and `env` (the game)."""
        return {
            "reward": self.reward and self.reward.function,
            "tools": [tool.function for tool in self.tools] or None,
            "env": self.game and self.game.make,
        }

    def unmet(self, rows: Sequence[Row]) -> str | None:
        return (self.reward and self.reward.unmet(rows)) or (self.game and self.game.unmet(rows)) or None

    def lacks_only_a_reference(self, row: Row) -> bool:
        """Returns whether the row cannot be graded, but could be if it had a reference answer."""
        return not has_reference(row) and bool(self.unmet([row])) and not self.unmet([replace(row, reference="0")])


Environments = Mapping[str | None, Environment]  # by name, which is None if a run has only one


def roots(environments: Environments) -> dict[str, object]:
    return {
        part if name is None else f"{name}.{part}": root
        for name, environment in environments.items()
        for part, root in environment.code().items()
    }
