"""Checks, after each weight update, that an engine scores a fixed sequence as the learner does.

Rollouts cannot serve for this: stale tokens and kept caches differ from the learner for good reason.
"""

import numpy as np

from nibble.trainer.messages import Floats

_GROWTH = 3.0  # times the gap at the start, which is rounding alone
_OTHER_MODEL = 0.5  # mean log-probability, far beyond any rounding
_NOISE = 0.05  # mean log-probability; bf16 rounding stays under this


class Agreement:
    """For one engine."""

    def __init__(self) -> None:
        self._first_gap: float | None = None
        self._last: tuple[Floats, Floats] | None = None

    def begin(self, learner: Floats, unaided: Floats, sent: Floats) -> None:
        """Takes the untrained model's scores: the learner's, and the engine's before and after it was sent them.

        Without the second, a transfer that spoils the weights from the first would be taken for rounding. A server
        that was running already may have held other weights, so the smaller gap counts.
        """
        if (gap := min(float(np.abs(learner - engine).mean()) for engine in (unaided, sent))) <= _OTHER_MODEL:
            self._first_gap, self._last = gap, (learner, sent)

    def check(self, learner: Floats, engine: Floats) -> tuple[float, str | None]:
        """The mean gap in log-probability, and a warning if the engine seems not to have the learner's weights."""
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
