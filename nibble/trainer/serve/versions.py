"""Counts each served policy's own updates. The orchestrator counts the updates of all policies together."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nibble.trainer.messages import Answer


class PolicyVersions:
    def __init__(self, at_start: Mapping[str, int]) -> None:
        """`at_start` has each policy's version in the checkpoint that the run went on from."""
        self._at_start = Counter(at_start)
        self._steps: dict[str, list[int]] = {}  # the run's steps since then that updated each policy

    def add(self, policy: str, step: int) -> None:
        """Notes that this step of the run updated this policy."""
        self._steps.setdefault(policy, []).append(step)

    def at(self, policy: str, step: int) -> int:
        """Returns the policy's version in the weights that the run had after this step."""
        return self._at_start[policy] + bisect_right(self._steps.get(policy, []), step)

    def restamp(self, policy: str, answer: Answer) -> Answer:
        """Returns the answer with the policy's own version on each token, in place of the run's step."""
        steps, places = np.unique(answer.versions, return_inverse=True)
        return replace(answer, versions=np.array([self.at(policy, step) for step in steps], np.int32)[places])
