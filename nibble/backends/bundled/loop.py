"""The training loop. One thread hears from every process, and after each message starts whatever can start."""

import queue
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.backends.bundled import messages as m
from nibble.backends.bundled.advantages import group_advantages
from nibble.backends.bundled.agreement import Agreement
from nibble.backends.bundled.crew import LEARNER, Crew, role
from nibble.backends.bundled.journal import Journal, last_line, staleness
from nibble.backends.bundled.prompts import Prompt, Tokenizer, shuffled
from nibble.backends.bundled.rollouts import Graded, Group, Pipeline
from nibble.backends.bundled.scheduler import Scheduler
from nibble.backends.job import Job
from nibble.backends.protocol import Ended
from nibble.core.children import Exited
from nibble.core.errors import RunError

Inbox = queue.SimpleQueue[tuple[int, Any]]  # (sender, message)

_FAILED_UPDATES = 4  # give up when this many updates' worth of groups in a row have no reward at all
_ABORT_SECONDS = 10.0  # how long an engine gets to hand over its unfinished answers


@dataclass(frozen=True)
class Stop:
    reason: str


@dataclass(frozen=True)
class _Batch:
    groups: list[Group]
    advantages: list[list[float | None]]
    started: float


class Loop:
    def __init__(
        self,
        job: Job,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        held_out: Sequence[Prompt],
        crew: Crew,
        journal: Journal,
        inbox: Inbox,
    ) -> None:
        settings = self._settings = job.settings
        self._out, self._held_out, self._crew, self._journal, self._inbox = (
            job.out,
            held_out,
            crew,
            journal,
            inbox,
        )
        self._updates = settings.schedule.updates
        self._prompts = shuffled(prompts, settings.seed)
        self._scheduler = Scheduler(
            prompts=settings.batch.prompts,
            updates=self._updates,
            max_staleness=settings.schedule.max_staleness,
        )
        self._pipeline = Pipeline(
            crew,
            tokenizer,
            settings.seed,
            post=lambda graded: inbox.put((LEARNER, graded)),
            record=lambda group, rollout: journal.rollout(self._due, group, rollout),
        )
        self._ready: dict[int, Group] = {}  # graded, and waiting for an update
        self._batch: _Batch | None = None  # in the learner now

        # New weights pass from the learner through the shared buffer to the engines. -1 is "still loading".
        self._learned, self._published, self._loaded = 0, -1, [-1] * len(crew.engines)
        self._learner_busy = True
        self._probes: dict[int, m.Floats] = {}
        self._agreements = [Agreement() for _ in crew.engines]

        self._saved = 0
        self._evaluated = -1
        self._evaluation: list[Group] | None = None  # the finished groups of the one under way
        self._failed_groups = self._tied_updates = 0  # in a row
        self._clock = time.monotonic()  # when the last update ended
        self._ending: Ended | None = None
        self._hurry = False
        self._engine_error: str | None = None

    def run(self) -> Ended:
        """Returns when the run is over and every rollout has its row."""
        try:
            while not (ended := self._result()):
                self._hear(*self._inbox.get())
                self._advance()
        except RunError as error:
            ended = Ended("failed", str(error))
        self._wind_down(ended)
        return ended

    @property
    def _due(self) -> int:
        return min(self._scheduler.taken + 1, self._updates)

    def _result(self) -> Ended | None:
        if self._hurry:
            return self._ending
        at_rest = self._saved == self._learned and self._batch is None
        if at_rest and self._learned == self._updates and not self._evaluation_due(self._learned):
            return Ended("finished")
        if at_rest and self._ending and not (self._ending.early and self._evaluation_due(self._learned)):
            return self._ending
        return None

    def _hear(self, sender: int, message: object) -> None:
        match message:
            case m.Generated(answers):
                self._pipeline.generated(sender, answers)
            case Graded():
                if group := self._pipeline.graded(message):
                    self._group_graded(group)
            case m.Updated(metrics):
                self._updated(metrics)
            case m.Published(probe):
                self._learner_busy, self._published = False, self._learned
                if self._published:  # the engines load version 0 for themselves
                    for engine in self._crew.engines:
                        engine.send(m.Load(self._published))
                self._probed(LEARNER, probe)
            case m.Loaded(version, probe):
                self._loaded[sender] = version
                self._probed(sender, probe)
            case m.Saved(folder):
                self._checkpointed(folder)
            case m.Notice(kind, text):
                self._journal.recorder.event(kind, step=self._due, message=text)
            case Stop(reason):
                self._hurry = (
                    self._ending is not None and self._ending.status == "stopped" and not self._ending.early
                )
                self._ending = Ended("stopped", reason)
            case m.Failed() | Exited():
                self._lost(sender, message)

    def _advance(self) -> None:
        version = min(self._loaded)
        if version < 0 or self._published < 0 or self._hurry:
            return
        if not self._learner_busy and (command := self._learner_command()):
            self._learner_busy = True
            self._crew.learner.send(command)
        # A synchronous run starts work only on idle engines, so that timing cannot change what shares a batch.
        synchronous = self._settings.schedule.max_staleness == 0
        evaluate = self._evaluation is None and self._evaluation_due(version)
        if evaluate and (self._pipeline.idle or not synchronous) and (not self._ending or self._ending.early):
            self._evaluation, samples = [], self._settings.eval.samples
            self._pipeline.start([Group(p.number, p, samples, eval_step=version) for p in self._held_out])
        if (self._pipeline.idle or not synchronous) and not self._ending:
            size = self._settings.batch.answers_per_prompt
            self._pipeline.start(
                [Group(n, next(self._prompts), size) for n in self._scheduler.admit(version)]
            )

    def _learner_command(self) -> object:
        learned, last = self._learned, self._learned == self._updates or self._ending is not None
        # The buffer is free once every engine has read it, and an evaluation keeps its weights to the end.
        can_publish = min(self._loaded) == self._published and not self._evaluation_due(self._published)
        wanted = not last or (self._evaluation_due(learned) and (not self._ending or self._ending.early))
        if self._published < learned and wanted and can_publish:
            return m.Publish()
        if self._saved < learned and (last or learned % self._settings.schedule.checkpoint_every == 0):
            return m.Save(self._out / "checkpoints" / f"step-{learned:06d}")
        if self._published == learned and not last and (taken := self._scheduler.take()):
            return self._update([self._ready.pop(group) for group in taken])
        return None

    def _evaluation_due(self, version: int) -> bool:
        every = self._settings.eval.every
        final = self._ending is not None and self._ending.early and version == self._learned
        wanted = version in (0, self._updates) or final or (every is not None and version % every == 0)
        return bool(self._held_out) and wanted and self._evaluated < version

    def _group_graded(self, group: Group) -> None:
        if group.eval_step is not None:
            assert self._evaluation is not None
            self._evaluation.append(group)
            if len(self._evaluation) == len(self._held_out):
                self._journal.evaluation(group.eval_step, self._evaluation, self._settings.eval.threshold)
                self._evaluated, self._evaluation = group.eval_step, None
        elif any(rollout.reward is not None for rollout in group.rollouts):
            self._failed_groups = 0
            self._ready[group.id] = group
            self._scheduler.finish(group.id)
        else:
            self._scheduler.drop(group.id)
            self._journal.untrained(self._due, group, "failed")
            self._failed_groups += 1
            if (
                self._failed_groups >= max(_FAILED_UPDATES * self._settings.batch.prompts, 32)
                and not self._ending
            ):
                grade = group.rollouts[0].grade
                assert grade is not None
                cause = f"{grade.outcome}: {last_line(grade.error or '')}"
                self._ending = Ended(
                    "failed", f"every rollout of {self._failed_groups} groups in a row failed ({cause})"
                )

    def _update(self, groups: list[Group]) -> m.Update:
        advantages = [group_advantages([rollout.reward for rollout in group.rollouts]) for group in groups]
        self._batch = _Batch(groups, advantages, time.monotonic())
        examples = []
        for group, values in zip(groups, advantages, strict=True):
            valid = [
                (r, r.answer, a)
                for r, a in zip(group.rollouts, values, strict=True)
                if r.answer and a is not None
            ]
            rollouts, answers, kept = zip(*valid, strict=True)
            oldest = max(staleness(rollout, self._learned + 1) for rollout in rollouts)
            if oldest > self._settings.schedule.max_staleness:
                raise RunError(
                    f"group {group.id} is {oldest} updates stale, which is a bug in nibble's scheduler"
                )
            examples.append(m.Example(group.prompt.tokens, answers, kept))
        return m.Update(examples)

    def _updated(self, metrics: dict[str, float]) -> None:
        batch, now = self._batch, time.monotonic()
        assert batch is not None
        self._learner_busy, self._batch = False, None
        self._learned += 1
        times = {"seconds": now - self._clock, "learn_seconds": now - batch.started}
        self._clock = now
        self._journal.update(self._learned, batch.groups, batch.advantages, metrics | times)
        self._tied_updates = 0 if any(any(values) for values in batch.advantages) else self._tied_updates + 1
        if self._tied_updates >= self._settings.schedule.patience and not self._ending:
            reason = (
                f"in {self._tied_updates} updates in a row every group's rewards tied, so there is nothing to learn "
                "from; check the reward, change the prompts' difficulty, or raise schedule.patience"
            )
            self._ending = Ended("stopped", reason, early=True)

    def _probed(self, sender: int, probe: m.Floats) -> None:
        self._probes[sender] = probe
        if len(self._probes) <= len(self._loaded):
            return
        if self._published == 0:
            self._clock = time.monotonic()
        for engine, agreement in enumerate(self._agreements):
            gap, warning = agreement.check(self._probes[LEARNER], self._probes[engine])
            self._journal.recorder.event("weights", step=self._published, engine=engine, logprob_gap=gap)
            if warning:
                self._journal.warn(self._published, warning)
        self._probes.clear()

    def _checkpointed(self, folder: Path) -> None:
        self._learner_busy, self._saved = False, self._learned
        self._journal.recorder.checkpoint(self._learned, folder)
        for old in sorted(folder.parent.glob("step-*"))[: -self._settings.schedule.keep_checkpoints]:
            shutil.rmtree(old)

    def _lost(self, sender: int, message: m.Failed | Exited) -> None:
        what = f"failed: {message.reason}" if isinstance(message, m.Failed) else message.how
        reason = f"the {role(sender).removesuffix('-0')} {what} (see logs/{role(sender)}.log)"
        if sender == LEARNER:
            raise RunError(reason)
        # The learner is alive, so what it has learned is saved first.
        self._engine_error = self._engine_error or reason
        self._ending = Ended("failed", self._engine_error)

    def _wind_down(self, ended: Ended) -> None:
        if not self._pipeline.idle and not self._engine_error:
            self._collect_unfinished()
        groups = [*self._pipeline.abandon(self._engine_error), *self._ready.values()]
        step = min(self._learned + 1, self._updates)
        for group in groups + (self._batch.groups if self._batch else []):
            if group.eval_step is None:
                self._journal.untrained(step, group, "stopped" if ended.status == "stopped" else "run_failed")

    def _collect_unfinished(self) -> None:
        waiting = set(range(len(self._crew.engines)))
        for engine in self._crew.engines:
            engine.send(m.Abort())
        deadline = time.monotonic() + _ABORT_SECONDS
        while waiting:
            try:
                sender, message = self._inbox.get(timeout=max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                return
            if isinstance(message, m.Generated | m.Aborted):
                for answer in message.answers:
                    self._pipeline.keep(answer)
            if isinstance(message, m.Aborted | Exited):
                waiting.discard(sender)
