"""The thread that takes jobs in turn, trains on them and records them. A job runs whether or not its client stays."""

import json
import queue
import statistics
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nibble.api.serve import Setup
from nibble.core.outcomes import is_failure
from nibble.core.recorder import LedgerRecorder
from nibble.env.chat.tokenizer import Tokenizer
from nibble.trainer import checkpoints
from nibble.trainer.checkpoints import POSITION, STATE
from nibble.trainer.learner.advantages import group_advantages
from nibble.trainer.messages import TrainingGroup
from nibble.trainer.models.hardware import Cores
from nibble.trainer.models.weights import load_model
from nibble.trainer.orchestrator.resume import ResumePoint
from nibble.trainer.serve.bodies import RefusedError, Training
from nibble.trainer.serve.generator import CANCELLATIONS, Generator
from nibble.trainer.serve.jobs import ScoredRollout, UpdateJob, make_job
from nibble.trainer.serve.policies import Policies
from nibble.trainer.serve.responses import Responses, ServedAnswer, ledger_fields

_JOBS_KEPT = 10_000


class Trainer:
    def __init__(
        self,
        setup: Setup,
        policies: Policies,
        generator: Generator,
        tokenizer: Tokenizer,
        recorder: LedgerRecorder,
        outset: ResumePoint,
        cores: Cores,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._setup, self._settings, self._policies, self._generator = setup, setup.settings, policies, generator
        self._tokenizer, self._recorder, self._cores, self._fail = tokenizer, recorder, cores, fail
        self.responses = Responses(self._unscored)
        self.jobs: OrderedDict[str, UpdateJob] = OrderedDict()
        self._step = self._saved = outset.position.updates  # updates made, over all policies
        self._groups = outset.group_offset
        self._versions: Counter[str] = Counter()
        if outset.again:
            recorder.rewind(self._step)
        if outset.checkpoint:
            self._restore(outset.checkpoint)
        self._promised, self._steps_promised = self._versions.copy(), self._step  # once the queue is done
        self._queue: queue.SimpleQueue[UpdateJob | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="nibble-learner", daemon=True)
        self._thread.start()

    def submit(self, body: Training) -> UpdateJob:
        with self.responses.mutex:
            if self._closed:
                raise RefusedError(503, "stopping", "the server is stopping")
            job = make_job(body, self.responses, self._promised, self._settings)
            for group in job.groups:
                self._groups += 1
                for rollout in group:
                    self._log(job, rollout)
            if job.policy and job.trains:
                self._promised[job.policy] += 1
                self._steps_promised += 1
            self.jobs[job.id] = job
            while len(self.jobs) > _JOBS_KEPT:
                self.jobs.popitem(last=False)
            self._queue.put(job)
        return job

    def close(self) -> None:
        """Makes the updates that were accepted, and saves a checkpoint."""
        with self.responses.mutex:
            self._closed = True
            self._queue.put(None)
        self._thread.join()

    def _log(self, job: UpdateJob, rollout: ScoredRollout) -> None:
        ending, scored = rollout.ending, rollout.scored
        rollout.ledger_id = self._recorder.log(
            step=self._steps_promised + 1,
            group=self._groups,
            outcome=ending.outcome,
            fault=ending.fault,
            reward=ending.reported_reward if ending.reward is None else ending.reward,
            error=scored.error,
            reference=scored.reference,
            parts=ending.parts or None,
            pending=True,
            **{"env": job.policy} | ledger_fields(rollout.turns),
        )

    def _unscored(self, served: ServedAnswer, why: str) -> None:
        error = served.answer.error
        outcome = "ungraded" if not error else "cancelled" if error in CANCELLATIONS else "engine_error"
        fields: dict[str, Any] = ledger_fields([served]) | {
            "outcome": outcome,
            "error": error,
            "trained": False,
            "reason": why,
        }
        self._recorder.log(step=self._steps_promised + 1, **fields)

    def _run(self) -> None:
        failure: Exception | None = None
        while job := self._queue.get():
            job.status = "running"
            self._cores.work()
            try:
                if failure:
                    raise failure
                last = self._train(job)
            except Exception as error:  # noqa: BLE001 - half an update may have been made, so nothing more is
                failure, last = error, {"status": "failed", "error": f"{type(error).__name__}: {error}"}
                self._fail(error)
            job.tell(last)
            job.status, job.groups = last["status"], []
            self._cores.rest()
        try:
            if not failure and self._saved < self._step:
                self._save(last=True)
        except Exception as error:  # noqa: BLE001 - the run is sealed with it
            self._fail(error)

    def _train(self, job: UpdateJob) -> dict[str, Any]:
        for rollout in (rollout for group in job.groups for rollout in group if rollout.reward is None):
            reason = "failed" if is_failure(rollout.ending.fault) else "unscored"
            self._recorder.settle(rollout.ledger_id, step=self._step + 1, trained=False, reason=reason)
        if not (job.policy and job.trains):
            return {"status": "done", "trained_rollouts": 0}
        began, policy, version = time.monotonic(), self._policies[job.policy], self._versions[job.policy]
        groups = [
            kept for group in job.groups if (kept := [rollout for rollout in group if rollout.reward is not None])
        ]
        values = list(map(self._advantages, groups))
        metrics = policy.learner.update(
            list(map(_example, groups, values)),
            version + 1,
            min(job.steps, len(groups)),
            lambda figures: job.tell({"gradient_step": len(job.lines) + 1} | figures),
        )
        self._step, self._versions[job.policy] = self._step + 1, version + 1
        self._generator.hand_over(policy, version + 1)
        for number, (group, advantages) in enumerate(zip(groups, values, strict=True)):
            skipped, turn = number in policy.learner.skipped, 0
            for rollout, advantage in zip(group, advantages, strict=True):
                self._recorder.settle(
                    rollout.ledger_id,
                    step=self._step,
                    trained=not skipped,
                    reason="skipped" if skipped else None,
                    advantage=policy.learner.advantages.get((number, turn), advantage),  # under PPO, the critic's
                    staleness=version - min(each.version for each in rollout.turns),
                )
                turn += len(rollout.turns)
        rollouts = [rollout for group in groups for rollout in group]
        tokens = sum(len(turn.answer.tokens) for rollout in rollouts for turn in rollout.turns)
        figures = metrics | {
            "model": job.policy,
            "version": version + 1,
            "reward": statistics.fmean(rollout.reward or 0.0 for rollout in rollouts),
            "trained_rollouts": len(rollouts),
            "trained_tokens": tokens,
            "answer_tokens": tokens / len(rollouts),
            "learn_seconds": time.monotonic() - began,
        }
        self._recorder.end_step(self._step, **figures)
        oldest = version + 1 - self._settings.schedule.max_staleness
        self.responses.give_up_all("stale", lambda served: served.policy == job.policy and served.version < oldest)
        if self._step % self._settings.schedule.checkpoint_every == 0:
            self._save(last=False)
        return {"status": "done", "step": self._step} | figures

    def _advantages(self, group: list[ScoredRollout]) -> list[float]:
        rewards = [rollout.reward for rollout in group]
        found = (
            rewards if self._settings.algorithm == "ppo" else group_advantages(rewards, self._settings.loss.advantage)
        )
        return [value or 0.0 for value in found]

    def _own_folder(self, folder: Path, name: str) -> Path:
        return folder if len(self._policies) == 1 else folder / name

    def _save(self, *, last: bool) -> None:
        out = self._setup.request.out
        self._recorder.flush()  # no checkpoint may be ahead of the ledger
        with checkpoints.writing(checkpoints.folder(out, self._step)) as unfinished:
            for name, policy in self._policies.items():
                policy.learner.save(own := self._own_folder(unfinished, name), last=last)
                policy.learner.save_state(own / STATE)
                self._tokenizer.save(own)
            (unfinished / POSITION).parent.mkdir(exist_ok=True)
            position = {"updates": self._step, "admitted": 0, "pending": [], "versions": self._versions}
            (unfinished / POSITION).write_text(json.dumps(position))
        self._recorder.checkpoint(self._step, checkpoints.folder(out, self._step))
        self._saved = self._step
        checkpoints.clean_up(out, self._settings.schedule.keep_checkpoints, None, live=True)

    def _restore(self, folder: Path) -> None:
        self._versions.update(json.loads((folder / POSITION).read_text())["versions"])
        for name, policy in self._policies.items():
            if (own := self._own_folder(folder, name)).is_dir():  # else the adapter is new
                saved = replace(self._setup.model, source=str(own), revision=None)
                policy.learner.restore(own / STATE, lambda: load_model(saved, torch.float32))  # noqa: B023 - called at once
                self._generator.hand_over(policy, self._versions[name])


def _example(group: list[ScoredRollout], advantages: list[float]) -> TrainingGroup:
    """Each turn is trained in the context that it was sampled in, with its rollout's advantage."""
    turns = [(turn, advantage) for rollout, advantage in zip(group, advantages, strict=True) for turn in rollout.turns]
    prompts, answers = tuple(turn.prompt for turn, _ in turns), tuple(turn.answer for turn, _ in turns)
    return TrainingGroup(prompts[0], answers, tuple(advantage for _, advantage in turns), prompts)
