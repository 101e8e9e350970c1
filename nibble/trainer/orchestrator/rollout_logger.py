"""Writes rollouts, updates and evaluations to the ledger, through the same recorder that users get."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nibble.config.environments import EnvironmentSpecs
from nibble.core.endings import last_line
from nibble.core.logs import log
from nibble.core.outcomes import Outcome
from nibble.core.recorder import LedgerRecorder
from nibble.env.accuracy import summarize
from nibble.trainer.dataset_fields import dataset_fields
from nibble.trainer.learner.advantages import is_tie
from nibble.trainer.messages import Updated
from nibble.trainer.orchestrator.batches import TrainingBatch
from nibble.trainer.orchestrator.groups import Group, RolloutState


class RolloutLogger:
    def __init__(
        self, recorder: LedgerRecorder, environments: EnvironmentSpecs, on_rollout: Callable[[RolloutState], None]
    ) -> None:
        """`on_rollout` is called with each rollout once it is recorded."""
        self.recorder = recorder
        self.group_offset = 0  # added to group ids, so that a prompt which is run again after a restart has a new one
        self._environments, self._on_rollout = environments, on_rollout
        self._errors_shown: set[tuple[str | None, Outcome]] = set()

    def rollout(self, step: int, rollout: RolloutState) -> None:
        """Records a graded rollout under `step` or its evaluation's step, and sets its `ledger_id`.

        For a training rollout, `update` or `untrained` later records whether it was trained on.
        """
        grade, group, env = rollout.grade, rollout.group, rollout.group.prompt.env
        assert grade is not None
        fields = self._fields(rollout)
        if group.eval_step is None:
            rollout.ledger_id = self.recorder.log(step=step, group=group.id + self.group_offset, pending=True, **fields)
        else:
            rollout.ledger_id = self.recorder.log_eval(step=group.eval_step, group=group.id, **fields)
        for cause in rollout.retries + ([f"the reward: {grade.incident}"] if grade.incident else []):
            self.recorder.event(
                "retry", step=step, message=f"{cause}; it was tried again", rollout_id=rollout.ledger_id
            )
        if grade.error and grade.reward is None and (env, grade.outcome) not in self._errors_shown:
            self._errors_shown.add((env, grade.outcome))
            where = "" if env is None else f" in {env}"
            of = "training" if group.eval_step is None else "the accuracy"
            self.warn("warning", step, f"first {grade.outcome}{where}, left out of {of}: {last_line(grade.error)}")
        self._on_rollout(rollout)

    def untrained(self, step: int, ledger_ids: Iterable[int | None], reason: str) -> None:
        """Records that these rollouts will never be trained on, and why."""
        for ledger_id in ledger_ids:
            assert ledger_id is not None
            self.recorder.settle(ledger_id, step=step, trained=False, reason=reason)

    def update(self, step: int, batch: TrainingBatch, result: Updated, more: Mapping[str, Any]) -> dict[str, Any]:
        """Records whether each rollout in `batch` was trained on, and ends `step` in the ledger.

        Returns the metrics that it recorded: the batch's own, the learner's from `result`, and `more`.
        """
        rewards: defaultdict[str, list[float]] = defaultdict(list)
        lengths, stalenesses, trained_lengths, surprise = [], [], [], 0.0
        for place, advantages in enumerate(batch.final_advantages(result.advantages)):
            for sample, advantage in zip(batch.groups[place], advantages, strict=True):
                if sample.reward is None:
                    self.untrained(step, [sample.ledger_id], "failed")
                    continue
                for name in {"reward", _metric_name("reward", sample.env)}:
                    rewards[name].append(sample.reward)
                lengths.append(sum(answer.length for _, answer in sample.sequences))
                stalenesses.append(batch.staleness(sample))
                surprise -= sum(float(answer.logprobs.sum()) for _, answer in sample.sequences)
                if place in result.skipped:
                    self.untrained(step, [sample.ledger_id], "skipped")
                    continue
                trained_lengths.append(lengths[-1])
                self.recorder.settle(
                    sample.ledger_id, step=step, trained=True, advantage=advantage, staleness=stalenesses[-1]
                )
        metrics = {
            **{name: statistics.mean(rewards[name]) for name in sorted(rewards)},
            "trained_rollouts": len(trained_lengths),
            "failed_rollouts": sum(map(len, batch.groups)) - len(lengths),
            "tied_groups": sum(is_tie([sample.reward for sample in group]) for group in batch.groups),
            "trained_tokens": sum(trained_lengths),
            "answer_tokens": statistics.fmean(lengths),
            "staleness": statistics.fmean(stalenesses),
            "entropy": surprise / sum(lengths),  # the mean surprise of sampled tokens estimates it without bias
            **result.metrics,
            **more,
        }
        self.recorder.end_step(step, **metrics)
        return metrics

    def evaluation(self, step: int, groups: Sequence[Group], threshold: float, **more: Any) -> None:
        """Records the accuracy of a finished evaluation, over all its groups and for each environment.

        An answer is right when its reward is at least `threshold`. The figures in `more` are recorded beside it.
        """

        def figures(chosen: Sequence[Group]) -> dict[str, Any]:
            return summarize([[rollout.reward for rollout in group.rollouts] for group in chosen], threshold)

        by_env = {
            _metric_name(name, env): value
            for env in self._environments
            if (own := [group for group in groups if group.prompt.env == env])
            for name, value in figures(own).items()
        }
        self.recorder.end_eval(step, **figures(groups) | by_env | more)

    def warn(self, kind: str, step: int | None, message: str) -> None:
        """Records an event, and tells the user of it at once."""
        self.recorder.event(kind, step=step, message=message)
        log.warning(f"{kind}: {message}")

    def _fields(self, rollout: RolloutState) -> dict[str, Any]:
        grade, answer, prompt = rollout.grade, rollout.answer, rollout.group.prompt
        assert grade is not None
        fields: dict[str, Any] = {
            "env": prompt.env,
            "prompt": rollout.prompt,
            "reference": prompt.row.reference,
            "completion": rollout.text,
            "outcome": grade.outcome,
            "fault": grade.fault,
            "reward": grade.reward,
            "error": grade.error,
            "dataset_row": prompt.number,
            "prompt_tokens": len(rollout.prompt_tokens),
            "grading_seconds": grade.seconds,
            "draw": rollout.group.id,
            "answer_index": rollout.index,
        }
        # The first of a group to be recorded has the prompt's tokens, and so has any for which a game wrote its own.
        is_shared = rollout.prompt_tokens is prompt.tokens
        if not (is_shared and rollout.group.prompt_recorded):
            fields["prompt_token_ids"] = rollout.prompt_tokens
            rollout.group.prompt_recorded |= is_shared
        if grade.parts:
            fields["parts"] = grade.parts
        if self._environments[prompt.env].has_turns:
            fields |= {"completion": rollout.messages or None, "turns": rollout.turns}
        if self._environments[prompt.env].tools:
            fields |= {name: rollout.tool_counts[name] for name in ("tool_calls", "bad_tool_calls")}
        if answer is not None:
            fields |= {
                "completion_tokens": answer.length,
                "token_ids": answer.tokens,
                "token_logprobs": answer.logprobs,
                "token_versions": answer.versions,
            }
            if answer.recomputed:
                fields["recomputed_at"] = list(answer.recomputed)
        return fields | dataset_fields(prompt.recorded)


def _metric_name(metric: str, env: str | None) -> str:
    return metric if env is None else f"{metric}/{env}"
