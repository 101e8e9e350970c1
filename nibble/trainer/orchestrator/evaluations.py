"""Decides which versions of the weights are evaluated on the held-out prompts."""

from nibble.trainer.orchestrator.context import RunContext


class EvaluationSchedule:
    def __init__(self, run: RunContext, has_prompts: bool, evaluated: int) -> None:
        self.evaluated = evaluated  # the newest version whose evaluation has finished, or -1
        self._run, self._has_prompts = run, has_prompts

    @property
    def given_up(self) -> bool:
        """Whether the run is ending with no further evaluation."""
        return bool(self._run.shutdown.ending) and not self._run.shutdown.evaluates_last_weights

    @property
    def complete(self) -> bool:
        """Whether the weights of the run's last update have been evaluated, or the run has no held-out prompts."""
        return not self._has_prompts or self.evaluated >= self._run.job.settings.schedule.updates

    def is_due(self, version: int) -> bool:
        """Returns whether this version of the weights is to be evaluated, and that evaluation has not finished."""
        if not self._has_prompts or self.evaluated >= version or self.given_up:
            return False
        settings = self._run.job.settings
        last = self._run.updates_begun if self._run.shutdown.ending else settings.schedule.updates
        return version in (0, last) or (settings.eval.every is not None and version % settings.eval.every == 0)
