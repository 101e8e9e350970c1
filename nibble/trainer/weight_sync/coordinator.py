"""Follows new weights from the learner to the engines, checks that they arrived, and knows which engines serve.

An engine serves from when it first holds the published version. Most engines fetch a version, when they are told
of it. With NCCL the learner pushes it to all at once, so a new engine has to wait for the learner. The same holds
where the learner trains in the buffer that the engines load from.

Even the untrained weights are sent, so that a route which cannot work fails before the first rollout.
"""

from collections import defaultdict
from dataclasses import replace

from nibble.api.prepare import Job
from nibble.trainer import messages as m
from nibble.trainer.orchestrator.engine_pool import Generation
from nibble.trainer.orchestrator.rollout_logger import Journal
from nibble.trainer.orchestrator.worker_group import Crew
from nibble.trainer.weight_sync.agreement import Agreement


class Handover:
    def __init__(self, job: Job, crew: Crew, journal: Journal, generation: Generation) -> None:
        self.gap = 0.0  # between engine and learner, at the last check
        self.published = m.UNKNOWN
        self._collective = job.plan.transfer == "nccl"
        self.pushes = self._collective or job.plan.learns_in_place(job.settings.lora.rank)
        self.started = False  # every engine has come up
        self.serving: set[int] = set()
        self._crew, self._journal, self._generation = crew, journal, generation
        self._width = job.plan.tensor_parallel
        self._newest: m.WeightsPublished | None = None
        self._coming: int | None = None  # the version that the learner is publishing
        self._holds: dict[int, int] = {}  # by the engines that are up
        self._holders: defaultdict[int, set[int]] = defaultdict(set)  # the reverse, for those that serve
        self._loading: set[int] = set()
        self._group: list[int] = []  # the engines in the NCCL group, in order
        self._probes: dict[int, m.Floats] = {}
        self._unaided: dict[int, m.Floats] = {}  # each engine's probe before it was sent any weights
        self._agreements: defaultdict[int, Agreement] = defaultdict(Agreement)

    @property
    def version(self) -> int:
        """The oldest that a serving engine holds."""
        return min(self.published, min(self._holders, default=m.UNKNOWN)) if self.started else m.UNKNOWN

    @property
    def free(self) -> bool:
        """Whether another version may be published."""
        enough = len(self._holds) >= (1 if self.started else len(self._crew.engines))
        return not self._loading and (enough or not self.pushes)

    @property
    def owed(self) -> bool:
        """Whether a new engine waits for the learner to push the same version again."""
        return self.pushes and len(self.serving) < len(self._holds)

    @property
    def starting(self) -> set[int]:
        """The engines that are not yet up."""
        return self._crew.engines.keys() - self._holds.keys()

    @property
    def loading(self) -> set[int]:
        """The engines that are taking new weights."""
        return self._loading

    def is_receiving(self, engine: int) -> bool:
        """Whether the learner would wait for it for ever."""
        return self._collective and self._coming is not None and engine in self._loading

    def publish(self, version: int) -> m.PublishWeights:
        self._coming = version
        if not self.pushes:
            return m.PublishWeights(version)
        same, self._group = self._group == sorted(self._holds), sorted(self._holds)
        self._loading = set(self._group)
        return m.PublishWeights(version, new_group=0 if same else len(self._group))

    def relay(self, broadcast: m.Broadcast) -> None:
        assert self._coming is not None
        for place, engine in enumerate(self._group if self._collective else sorted(self._loading)):
            own = broadcast.rendezvous and replace(broadcast.rendezvous, rank_offset=1 + place * self._width)
            self._crew.engines[engine].send(m.LoadWeights(self._coming, replace(broadcast, rendezvous=own)))

    def was_published(self, newest: m.WeightsPublished) -> None:
        assert self._coming is not None
        self.published, self._newest, self._coming = self._coming, newest, None
        for engine in self._holds:
            self._settle(engine)

    def was_loaded(self, engine: int, version: int, probe: m.Floats) -> None:
        self._forget(engine)
        self._holds[engine], self._probes[engine] = version, probe
        if version == m.UNKNOWN:
            self._unaided[engine] = probe
        if engine in self.serving:
            self._holders[version].add(engine)
        self._settle(engine)

    def was_lost(self, engine: int) -> int:
        """Gives how many answers it held."""
        self._forget(engine)
        self.serving.discard(engine)
        if engine in self._group:
            self._group = []
        return self._generation.leave(engine)

    def _forget(self, engine: int) -> None:
        self._loading.discard(engine)
        if (version := self._holds.pop(engine, m.UNKNOWN)) in self._holders:
            self._holders[version].discard(engine)
            if not self._holders[version]:
                del self._holders[version]

    def _settle(self, engine: int) -> None:
        if self._newest is None or self._coming is not None or engine in self._loading:
            return
        if self._holds[engine] != self.published:
            if not self.pushes:
                self._loading.add(engine)
                self._crew.engines[engine].send(m.LoadWeights(self.published, self._newest.weights))
            return
        if engine not in self.serving:
            self.serving.add(engine)
            self._holders[self.published].add(engine)
            self.started |= len(self.serving) == len(self._crew.engines)
            self._generation.join(engine)
        if (unaided := self._unaided.pop(engine, None)) is not None and self.published == 0:
            self._agreements[engine].begin(self._newest.probe, unaided, self._probes[engine])
        if engine in self._probes:
            self.gap, warning = self._agreements[engine].check(self._newest.probe, self._probes.pop(engine))
            self._journal.recorder.event("weights", step=self.published, engine=engine, logprob_gap=self.gap)
            if warning:
                self._journal.tell("warning", self.published, warning)
