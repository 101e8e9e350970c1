"""Writes what the trainer does to the ledger, through the recorder that users get."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from nibble.config.environments import EnvironmentSpecs
from nibble.core.endings import last_line
from nibble.core.outcomes import Outcome
from nibble.core.recorder import LedgerRecorder
from nibble.env.accuracy import summarize
from nibble.trainer.learner.advantages import is_tie
from nibble.trainer.orchestrator.groups import Group, RolloutState


class Journal:
    def __init__(self, recorder: LedgerRecorder, sources: EnvironmentSpecs, say: Callable[[str], None]) -> None:
        self.recorder = recorder
        self.group_offset = 0
        self._sources, self._say = sources, say
        self._errors_shown: set[tuple[str | None, Outcome]] = set()

    def rollout(self, step: int, rollout: RolloutState) -> None:
        """How a rollout ended, as soon as that is known. `step` is the next update due."""
        grade, answer, group, env = rollout.grade, rollout.answer, rollout.group, rollout.group.prompt.env
        assert grade is not None
        fields: dict[str, Any] = {
            "group": group.id + (self.group_offset if group.eval_step is None else 0),
            "env": env,
            "prompt": rollout.prompt,
            "reference": group.prompt.row.reference,
            "completion": rollout.text,
            "outcome": grade.outcome,
            "fault": grade.fault,
            "reward": grade.reward,
            "error": grade.error,
            "dataset_row": group.prompt.number,
            "prompt_tokens": len(rollout.opening),
            "grading_seconds": grade.seconds,
        }
        if grade.parts:
            fields["parts"] = grade.parts
        if self._sources[env].has_turns:
            calls = {
                name: rollout.counts[name] for name in ("tool_calls", "bad_tool_calls") if self._sources[env].tools
            }
            fields |= {"completion": rollout.messages or None, "turns": rollout.turns, **calls}
        if answer is not None:
            fields |= {
                "completion_tokens": answer.length,
                "token_ids": answer.tokens,
                "token_logprobs": answer.logprobs,
                "token_versions": answer.versions,
            }
        if group.eval_step is None:
            number = rollout.ledger_id = self.recorder.log(step=step, pending=True, **fields)
        else:
            number = self.recorder.log_eval(step=group.eval_step, **fields)
        for incident in rollout.incidents + ([f"the reward: {grade.incident}"] if grade.incident else []):
            self.recorder.event("retry", step=step, message=f"{incident}; it was tried again", rollout_id=number)
        if grade.error and grade.reward is None and (env, grade.outcome) not in self._errors_shown:
            self._errors_shown.add((env, grade.outcome))
            where = "" if env is None else f" in {env}"
            self.tell("warning", step, f"first {grade.outcome}{where}, left out of training: {last_line(grade.error)}")

    def untrained(self, step: int, group: Group, reason: str) -> None:
        for rollout in group.rollouts:
            self.recorder.settle(rollout.ledger_id, step=step, trained=False, reason=reason)

    def update(
        self,
        step: int,
        groups: Sequence[Group],
        advantages: Sequence[Sequence[float | None]],
        metrics: Mapping[str, float],
        skipped: Container[int] = (),
    ) -> None:
        """`skipped` has the places of the groups whose gradient step was not taken."""
        rewards: defaultdict[str, list[float]] = defaultdict(list)
        lengths, stalenesses, surprise, trained = [], [], 0.0, []
        for place, (group, values) in enumerate(zip(groups, advantages, strict=True)):
            for rollout, advantage in zip(group.rollouts, values, strict=True):
                answer = rollout.answer
                if advantage is None or answer is None or rollout.reward is None:
                    self.recorder.settle(rollout.ledger_id, step=step, trained=False, reason="failed")
                    continue
                for name in {"reward", _of_env("reward", group.prompt.env)}:
                    rewards[name].append(rollout.reward)
                lengths.append(answer.length)
                stalenesses.append(rollout.staleness(step))
                surprise -= float(answer.logprobs.sum())
                if place in skipped:
                    self.recorder.settle(rollout.ledger_id, step=step, trained=False, reason="skipped")
                    continue
                trained.append(answer.length)
                self.recorder.settle(
                    rollout.ledger_id, step=step, trained=True, advantage=advantage, staleness=stalenesses[-1]
                )
        self.recorder.end_step(
            step,
            **{name: statistics.mean(rewards[name]) for name in sorted(rewards)},
            trained_rollouts=len(trained),
            failed_rollouts=sum(group.size for group in groups) - len(lengths),
            tied_groups=sum(is_tie([rollout.reward for rollout in group.rollouts]) for group in groups),
            trained_tokens=sum(trained),
            answer_tokens=statistics.fmean(lengths),
            staleness=statistics.fmean(stalenesses),
            entropy=surprise / sum(lengths),  # the mean surprise of sampled tokens estimates it without bias
            **metrics,
        )

    def evaluation(self, step: int, groups: Sequence[Group], threshold: float) -> None:
        def figures(chosen: Sequence[Group]) -> dict[str, Any]:
            ordered = sorted(chosen, key=lambda group: group.id)
            return summarize([[rollout.reward for rollout in group.rollouts] for group in ordered], threshold)

        by_env = {
            _of_env(name, env): value
            for env in self._sources
            if (own := [group for group in groups if group.prompt.env == env])
            for name, value in figures(own).items()
        }
        self.recorder.end_eval(step, **figures(groups) | by_env)

    def tell(self, kind: str, step: int | None, message: str) -> None:
        """An event that the user should hear of at once."""
        self.recorder.event(kind, step=step, message=message)
        self._say(f"{kind}: {message}")


def _of_env(figure: str, env: str | None) -> str:
    return figure if env is None else f"{figure}/{env}"
