"""Points out what looks wrong in an imported log. These are rules of thumb, so they never change an outcome."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from nibble.audit.importers.log import Fields

# What a tool says when its environment is broken, and not when the model's code is wrong.
_BROKEN = re.compile(
    r"ModuleNotFoundError: No module named '[\w.]+'|No space left on device|Cannot allocate memory"
    r"|Too many open files|Connection (?:refused|reset by peer)|Temporary failure in name resolution"
    r"|Cannot connect to the Docker daemon"
    r"|Rate limit exceeded|50[234] (?:Bad Gateway|Service Unavailable|Gateway Time-?out)",
    re.IGNORECASE,
)
_TOOL_RESPONSE = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)
_BROKEN_TYPES = ("timeout", "permission", "unknown")  # of Inspect's tool errors


def suspicion(fields: Fields) -> str | None:
    completion = fields.get("completion")
    turns = [turn for turn in completion if isinstance(turn, Mapping)] if isinstance(completion, list) else []
    tool_turns = [turn for turn in turns if turn.get("role") != "assistant"]
    # verl gives a whole conversation as text.
    texts = _TOOL_RESPONSE.findall(completion) if isinstance(completion, str) else []
    for text in [*texts, *(f"{turn.get('content')} {turn.get('error') or ''}" for turn in tool_turns)]:
        if found := _BROKEN.search(text):
            return f"a tool's output has an infrastructure error ({found[0]})"
    for turn in tool_turns:
        if isinstance(turn.get("error"), Mapping) and turn["error"].get("type") in _BROKEN_TYPES:
            return f"a tool call ended in an error of the type {turn['error']['type']!r}"
    spoke = any(turn.get("content") or turn.get("tool_calls") for turn in turns if turn.get("role") == "assistant")
    is_empty = not completion.strip() if isinstance(completion, str) else isinstance(completion, list) and not spoke
    return "the answer is empty, which may be a failure to generate" if is_empty and not fields.get("error") else None


class SuspectCounts:
    """Counts an imported log's rollouts, groups and rewards, and its suspects, which are rollouts that look wrong.

    `contradictions` compares the counts with the totals that the log itself claims.
    """

    def __init__(self) -> None:
        self.rewards: list[float] = []  # as the log gave them
        self.groups: Counter[object] = Counter()
        self.suspects: defaultdict[str, list[float | None]] = defaultdict(list)  # their rewards, by cause

    def add(self, fields: Fields) -> None:
        reward = fields.get("reward")
        number = float(reward) if isinstance(reward, int | float) and math.isfinite(reward) else None
        self.rewards += [] if number is None else [number]
        self.groups[fields["step"], str(fields.get("group"))] += 1
        if cause := fields.get("suspect"):
            self.suspects[cause].append(number)

    def contradictions(self, claims: Mapping[str, Any], name: str) -> Iterator[str]:
        counted = {
            "rollouts": ("rollouts", self.groups.total()),
            "groups": ("prompts", len(self.groups)),
            "group_size": ("rollouts for each prompt", max(self.groups.values(), default=0)),
            "reward": ("as the mean reward", sum(self.rewards) / len(self.rewards) if self.rewards else None),
        }
        for key, claimed in claims.items():
            what, found = counted[key]
            if isinstance(claimed, int | float) and (found is None or not math.isclose(claimed, found, abs_tol=1e-3)):
                rows = "have no reward" if found is None else f"give {found:.5g}"
                yield f"the summary of {name} says {claimed:.5g} {what}, and its rows {rows}; the rows were kept"


def describe(cause: str, rewards: list[float | None], total: int) -> str:
    scores = Counter(reward for reward in rewards if reward is not None).most_common(3)
    scored = " and ".join(f"{count:,}{' of those still' * (reward > 0)} scored {reward:g}" for reward, count in scores)
    return f"in {len(rewards):,} of {total:,} rollouts {cause}" + (f"; {scored}" if scored else "")
