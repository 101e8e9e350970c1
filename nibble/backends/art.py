"""Records ART's trajectory groups, including the exceptions that ART keeps apart from the trajectories."""

import re
from collections.abc import Iterable
from typing import Any

from nibble.audit.importers.log import split_conversation
from nibble.core.endings import RecordError
from nibble.core.recorder import LedgerRecorder

# Outcomes by the name of the exception's class, since ART does not keep the exception. The first match counts.
_ENDINGS = (
    ("ModelTimeoutError", {"outcome": "timeout", "fault": "model"}),
    ("ModelCrashError", {"outcome": "crashed"}),
    ("Sandbox", {"outcome": "sandbox_error"}),
    ("Timeout", {"outcome": "timeout"}),
    ("Cancelled", {"outcome": "cancelled"}),
)


def log_groups(recorder: LedgerRecorder, groups: Iterable[Any], *, step: int, **metrics: Any) -> None:
    """Records the rollouts and exceptions in ART's `TrajectoryGroup`s, and ends `step` with `metrics`.

    Call it before a judge rescales their rewards. Raises `RecordError` if an item is not such a group.
    """
    groups = list(groups)
    if not all(hasattr(group, "trajectories") for group in groups):
        raise RecordError("give the TrajectoryGroups as gathered; a judge gives None for one that it fails on")
    for number, group in enumerate(groups):
        rollouts = list(map(_rollout, group.trajectories))
        for fields in rollouts:
            recorder.log(step=step, group=number, **fields)
        for failure in group.exceptions:
            kind = re.sub(r"<class '(?:.*\.)?(\w+)'>", r"\1", failure.type)
            ending = next((ending for name, ending in _ENDINGS if name in kind), {"outcome": "engine_error"})
            recorder.log(
                step=step,
                group=number,
                prompt=rollouts[0]["prompt"] if rollouts else None,
                error=f"{kind}: {failure.message}",
                traceback=failure.traceback,
                trained=False,
                reason="failed",
                **ending,
            )
    recorder.end_step(step, **metrics)


def _rollout(trajectory: Any) -> dict[str, Any]:
    messages, turns = trajectory.messages(), trajectory.messages_and_choices
    sampled = [number for number, turn in enumerate(turns) if hasattr(turn, "finish_reason")]
    prompt, completion = (messages[: sampled[0]], messages[sampled[0] :]) if sampled else split_conversation(messages)
    # RULER overwrites the reward with a score that is relative to the group, and keeps the first one here.
    judged = "independent_reward" in trajectory.metrics
    return {
        "prompt": prompt,
        "completion": completion,
        "reward": trajectory.metrics["independent_reward"] if judged else trajectory.reward,
        "judged_reward": trajectory.reward if judged else None,
        "outcome": "truncated" if sampled and turns[sampled[-1]].finish_reason == "length" else None,
        "metrics": trajectory.metrics or None,
        "metadata": trajectory.metadata or None,
        "other_histories": [history.messages() for history in trajectory.additional_histories] or None,
    }
