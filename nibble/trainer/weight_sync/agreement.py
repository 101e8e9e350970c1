"""Checks, after each weight sync, that an engine scores a fixed sequence as the learner does.

Rollouts cannot serve for this: stale tokens and kept caches differ from the learner for good reason.
"""

import numpy as np

from nibble.trainer.messages import Floats

_GROWTH = 3.0  # a gap may grow to this many times the first gap, which comes from rounding alone
_OTHER_MODEL = 0.5  # a mean gap in log-probability above this means a different model
_NOISE = 0.05  # bf16 rounding keeps the mean gap in log-probability under this


class Agreement:
    """Tracks the gap between one engine's log-probabilities and the learner's, from one weight sync to the next."""

    def __init__(self) -> None:
        self._first_gap: float | None = None
        self._last: tuple[Floats, Floats] | None = None

    def begin(self, learner: Floats, before: Floats, after: Floats) -> None:
        """Sets the gap that rounding alone explains, from log-probabilities of one sequence under the starting weights.

        `before` and `after` are the engine's, around the first weight sync, and the smaller gap from `learner` counts.
        With `after` alone, a sync that always spoils the weights would pass for rounding. With `before` alone, a server
        that held other weights would. A gap so large that it means another model sets nothing.
        """
        if (gap := min(float(np.abs(learner - engine).mean()) for engine in (before, after))) <= _OTHER_MODEL:
            self._first_gap, self._last = gap, (learner, after)

    def check(self, learner: Floats, engine: Floats) -> tuple[float, str | None]:
        """Compares the learner's and the engine's log-probabilities of one sequence, and keeps them for next time.

        Returns their mean absolute gap, and a warning if the engine seems to lack the learner's weights, or else None.
        """
        gap = float(np.abs(learner - engine).mean())
        last, self._last = self._last, (learner, engine)
        if self._first_gap is None or last is None:
            self._first_gap = gap
            other = f"the engine's log-probabilities are {gap:.2f} a token from the learner's; is it the same model?"
            return gap, None if gap <= _OTHER_MODEL else other
        if np.array_equal(engine, last[1]) and np.abs(learner - last[0]).max() > 1e-3:
            return gap, "the engine acknowledged new weights, but still scores exactly as it did with the old"
        if not gap <= max(_NOISE, _GROWTH * self._first_gap):
            return (gap, f"the gap between engine and learner grew from {self._first_gap:.3f} to {gap:.3f} a token")
        return gap, None
