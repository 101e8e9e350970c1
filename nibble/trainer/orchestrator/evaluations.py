"""Says when the held-out prompts are due, and gathers the groups of the evaluation under way."""

from collections.abc import Sequence

from nibble.config.settings import Settings
from nibble.env.chat.tokenizer import Prompt
from nibble.trainer.orchestrator.groups import Group
from nibble.trainer.orchestrator.rollout_logger import Journal


class Evaluations:
    def __init__(self, settings: Settings, held_out: Sequence[Prompt], journal: Journal, evaluated: int) -> None:
        """`evaluated` is the last version of the weights that has been, or -1."""
        self.given_up = False
        self._settings, self._updates = settings.eval, settings.schedule.updates
        self._held_out, self._journal, self._evaluated = held_out, journal, evaluated
        self._graded: list[Group] | None = None
        self._once_more = False

    @property
    def under_way(self) -> bool:
        return self._graded is not None

    @property
    def complete(self) -> bool:
        """Whether the weights of the run's last update have had theirs."""
        return not self._held_out or self._evaluated >= self._updates

    def due(self, version: int, newest: int) -> bool:
        if not self._held_out or self._evaluated >= version or self.given_up:
            return False
        every, final = self._settings.every, self._once_more and version == newest
        return version in (0, self._updates) or final or (every is not None and version % every == 0)

    def end_early(self, *, once_more: bool) -> None:
        self._once_more, self.given_up = once_more, not once_more

    def start(self, version: int) -> list[Group]:
        self._graded = []
        return [Group(n, prompt, self._settings.samples, eval_step=version) for n, prompt in enumerate(self._held_out)]

    def graded(self, group: Group) -> None:
        assert self._graded is not None
        assert group.eval_step is not None
        self._graded.append(group)
        if len(self._graded) == len(self._held_out):
            self._journal.evaluation(group.eval_step, self._graded, self._settings.threshold)
            self._evaluated, self._graded = group.eval_step, None
