"""Makes the last checks and runs the loop, from the last checkpoint again whenever the learner is lost."""

import contextlib
from collections import Counter
from dataclasses import replace

from nibble.api.prepare import Job
from nibble.backends.protocol import Ended, Session
from nibble.core.ledger.layout import LEDGER
from nibble.detect.state_file import StateFile
from nibble.trainer import checkpoints
from nibble.trainer.inference.vllm.checks import supported_version
from nibble.trainer.orchestrator.resume import ResumePoint, find_resume_point
from nibble.trainer.orchestrator.rollout_logger import Journal
from nibble.trainer.orchestrator.update_loop import Inbox, LearnerLostError, Loop
from nibble.trainer.orchestrator.worker_group import LEARNER, Crew, preload
from nibble.trainer.preflight import check_inputs, try_code

_RESTARTS = 3  # from one checkpoint


class Driver:
    def __init__(self, job: Job) -> None:
        self._job, self._trained = job, False
        self._tried = try_code(job, meanwhile=lambda: preload(job))
        self._crew = Crew(job, fork=True)

    def check(self) -> list[str]:
        job = self._job
        self._inputs = check_inputs(job, *self._tried)
        on_vllm = job.plan.engine == "vllm"
        self._vllm = supported_version(job.settings, job.plan, job.model) if on_vllm else None
        self._crew.reserve()
        resuming = job.resume and (job.out / LEDGER).exists()
        self._outset = find_resume_point(job.out, bool(self._inputs.held_out)) if resuming else ResumePoint()
        return [*job.plan.warnings, *self._inputs.warnings]

    def train(self, session: Session) -> Ended:
        job, outset, inbox, self._trained = self._job, self._outset, Inbox(), True
        journal = Journal(session.recorder, job.sources, session.say)
        session._listen(lambda news: inbox.put((LEARNER, news)))
        session.recorder.event("placement", message=str(job.plan), vllm=self._vllm)
        deaths: Counter[int] = Counter()  # of the learner, by the checkpoint that it started from
        while True:
            with contextlib.closing(self._crew) as crew:
                _go_back(journal, outset)
                if outset.earlier is None:
                    checkpoints.remove_snapshots(job.out)
                crew.begin(self._inputs, outset.first_weights(job.out), lambda *heard: inbox.put(heard))
                try:
                    return Loop(job, self._inputs, crew, journal, inbox, outset).run()
                except LearnerLostError as error:
                    deaths[outset.position.updates] += 1
                    lost = error
            for _ in range(inbox.qsize()):  # what the lost crew still said means nothing to the next
                inbox.get()
            if session._stop:
                return Ended("stopped", f"{session._stop.reason}, after {lost}")
            journal.recorder.flush()
            outset = find_resume_point(job.out, bool(self._inputs.held_out))
            if deaths[outset.position.updates] > _RESTARTS:
                raise lost
            told = f"{lost}; a new one goes on after update {outset.position.updates}"
            # The usual killer that strikes twice is the kernel, for memory.
            if deaths[outset.position.updates] > 1 or lost.out_of_memory:
                smaller = max(1, job.settings.batch.micro_tokens // 2)
                job = replace(job, settings=job.settings.changed({"batch.micro_tokens": smaller}))
                told += f", with micro-batches of {smaller} tokens"
            journal.tell("replaced", outset.position.updates, told)
            self._crew = Crew(job, cluster=crew.cluster)

    def close(self) -> None:
        job = self._job
        self._crew.close()
        if self._trained and job.monitored:
            checkpoints.clean_up(job.out, job.settings.schedule.keep_checkpoints, StateFile(job.out).read(), live=False)


def _go_back(journal: Journal, outset: ResumePoint) -> None:
    journal.group_offset = outset.group_offset
    if outset.again:
        journal.recorder.rewind(outset.position.updates)
    if outset.checkpoint and not outset.recorded:
        journal.recorder.checkpoint(outset.position.updates, outset.checkpoint)
