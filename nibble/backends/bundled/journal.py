"""Writes what the trainer does to the ledger, through the recorder that users get."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from nibble.backends.bundled.evaluation import summarize
from nibble.backends.bundled.rollouts import Group, Rollout
from nibble.core.outcomes import Outcome
from nibble.core.recorder import Recorder


class Journal:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._errors_shown: set[Outcome] = set()

    def rollout(self, step: int, group: Group, rollout: Rollout) -> None:
        """How a rollout ended, as soon as that is known. `step` is the next update due."""
        grade, answer, row = rollout.grade, rollout.answer, group.prompt.row
        assert grade is not None
        fields: dict[str, Any] = {
            "group": group.id,
            "prompt": row.prompt,
            "reference": row.reference,
            "completion": rollout.text,
            "outcome": grade.outcome,
            "fault": grade.fault,
            "reward": grade.reward,
            "error": grade.error,
            "dataset_row": group.prompt.number,
            "prompt_tokens": len(group.prompt.tokens),
            "grading_seconds": grade.seconds,
        }
        if grade.parts:
            fields["parts"] = grade.parts
        if answer is not None:
            fields |= {
                "completion_tokens": len(answer.tokens),
                "token_ids": answer.tokens,
                "token_logprobs": answer.logprobs,
                "token_versions": answer.versions,
            }
        if group.eval_step is None:
            rollout.ledger_id = self.recorder.log(step=step, pending=True, **fields)
        else:
            self.recorder.log_eval(step=group.eval_step, **fields)
        if grade.incident:
            self.recorder.event(
                "grader_retry", step=step, message=f"{grade.incident}; a retry graded the answer"
            )
        if grade.error and grade.reward is None and grade.outcome not in self._errors_shown:
            self._errors_shown.add(grade.outcome)
            self.warn(step, f"first {grade.outcome}, left out of training: {last_line(grade.error)}")

    def untrained(self, step: int, group: Group, reason: str) -> None:
        for rollout in group.rollouts:
            self.recorder.settle(rollout.ledger_id, step=step, trained=False, reason=reason)

    def update(
        self,
        step: int,
        groups: Sequence[Group],
        advantages: Sequence[Sequence[float | None]],
        metrics: Mapping[str, float],
    ) -> None:
        rewards, lengths, stalenesses, surprise = [], [], [], 0.0
        for group, values in zip(groups, advantages, strict=True):
            for rollout, advantage in zip(group.rollouts, values, strict=True):
                if advantage is None or rollout.answer is None or rollout.reward is None:
                    self.recorder.settle(rollout.ledger_id, step=step, trained=False, reason="failed")
                    continue
                rewards.append(rollout.reward)
                lengths.append(len(rollout.answer.tokens))
                stalenesses.append(staleness(rollout, step))
                surprise -= float(rollout.answer.logprobs.sum())
                self.recorder.settle(
                    rollout.ledger_id, step=step, trained=True, advantage=advantage, staleness=stalenesses[-1]
                )
        self.recorder.end_step(
            step,
            reward=statistics.mean(rewards),
            trained_rollouts=len(rewards),
            failed_rollouts=sum(group.size for group in groups) - len(rewards),
            tied_groups=sum(not any(values) for values in advantages),
            trained_tokens=sum(lengths),
            answer_tokens=statistics.fmean(lengths),
            staleness=statistics.fmean(stalenesses),
            entropy=surprise / sum(lengths),  # the mean surprise of sampled tokens estimates it without bias
            **metrics,
        )

    def evaluation(self, step: int, groups: Sequence[Group], threshold: float) -> None:
        ordered = sorted(groups, key=lambda group: group.id)
        self.recorder.end_eval(
            step, **summarize([[r.reward for r in g.rollouts] for g in ordered], threshold)
        )

    def warn(self, step: int | None, message: str) -> None:
        self.recorder.event("warning", step=step, message=message)


def staleness(rollout: Rollout, update: int) -> int:
    """The learner's version before the update, less the version of the rollout's oldest token."""
    assert rollout.answer is not None
    return update - 1 - int(rollout.answer.versions.min())


def last_line(error: str) -> str:
    """Of a traceback, the exception."""
    return error.strip().rpartition("\n")[2]
