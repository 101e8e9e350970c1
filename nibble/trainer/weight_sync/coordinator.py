"""Follows new weights from the learner to the engines, checks that they arrived, and knows which engines serve.

An engine serves from when it first holds the published version. Most engines fetch a version when they hear of
it. With NCCL the learner pushes it to all engines at once, so a new engine has to wait for the learner. The same
holds where the learner trains in the buffer that the engines load from.

Even the untrained weights are sent, so that a route which cannot work fails before the first rollout.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from nibble.core.processes import Worker
from nibble.trainer import messages as m
from nibble.trainer.placement.plan import Plan
from nibble.trainer.weight_sync.agreement import Agreement


class WeightSync:
    def __init__(
        self,
        plan: Plan,
        lora_rank: int | None,
        engines: Mapping[int, Worker],
        on_serving: Callable[[int], None],
        on_checked: Callable[[int, int, float, str | None], None],
    ) -> None:
        """Sets up weight sync for `engines`. `on_serving` is called with an engine's number when it may take work.

        After each sync, `on_checked` is called with the version, the engine's number, the mean gap between its
        log-probabilities and the learner's, and a warning or None.
        """
        self.gap = 0.0  # the mean gap in log-probability between engine and learner, at the last check
        self.published = m.UNKNOWN
        self._collective = plan.transfer == "nccl"
        self.needs_learner = plan.needs_learner(lora_rank)  # for an engine to load any version
        self.started = False  # every engine has served at least once
        self.serving: set[int] = set()
        self.loading: set[int] = set()  # the engines that are taking new weights
        self._engines, self._on_serving, self._on_checked = engines, on_serving, on_checked
        self._width = plan.tensor_parallel
        self._newest: m.WeightsPublished | None = None
        self._coming: int | None = None  # the version that the learner is publishing
        self._holds: dict[int, int] = {}  # the version of each engine that is up
        self._holders: defaultdict[int, set[int]] = defaultdict(set)  # the reverse, for the engines that serve
        self._group: list[int] = []  # the engines in the NCCL group, in order
        self._probes: dict[int, m.Floats] = {}
        self._first_probes: dict[int, m.Floats] = {}  # each engine's probe before it was sent any weights
        self._agreements: defaultdict[int, Agreement] = defaultdict(Agreement)

    @property
    def serving_version(self) -> int:
        """The oldest version that a serving engine holds, or `UNKNOWN` while there is none."""
        return min(self.published, min(self._holders, default=m.UNKNOWN)) if self.started else m.UNKNOWN

    @property
    def has_engines(self) -> bool:
        """Whether the run has any engine left, even one that is still starting."""
        return bool(self._engines)

    @property
    def can_publish(self) -> bool:
        """Whether the engines are ready for another version."""
        enough = len(self._holds) >= (1 if self.started else len(self._engines))
        return not self.loading and (enough or not self.needs_learner)

    @property
    def engine_waits(self) -> bool:
        """Whether a new engine waits for the learner to publish the same version again."""
        return self.needs_learner and len(self.serving) < len(self._holds)

    @property
    def starting(self) -> set[int]:
        """The engines that are not yet up."""
        return self._engines.keys() - self._holds.keys()

    def learner_waits_for(self, engine: int) -> bool:
        """Returns whether the learner is in a collective with this engine, and so would hang if the engine died."""
        return self._collective and self._coming is not None and engine in self.loading

    def begin(self, version: int) -> m.PublishWeights:
        """Notes that a version is on its way, and returns the learner's command to publish it."""
        self._coming = version
        if not self.needs_learner:
            return m.PublishWeights(version)
        same, self._group = self._group == sorted(self._holds), sorted(self._holds)
        self.loading = set(self._group)
        return m.PublishWeights(version, new_group=0 if same else len(self._group))

    def on_broadcast(self, broadcast: m.Broadcast) -> None:
        """Tells each engine to take the weights that the learner is offering now."""
        assert self._coming is not None
        for place, engine in enumerate(self._group if self._collective else sorted(self.loading)):
            own = broadcast.rendezvous and replace(broadcast.rendezvous, rank_offset=1 + place * self._width)
            self._engines[engine].send(m.LoadWeights(self._coming, replace(broadcast, rendezvous=own)))

    def on_published(self, newest: m.WeightsPublished) -> None:
        assert self._coming is not None
        self.published, self._newest, self._coming = self._coming, newest, None
        for engine in self._holds:
            self._advance(engine)

    def on_loaded(self, engine: int, version: int, probe: m.Floats) -> None:
        self._forget(engine)
        self._holds[engine], self._probes[engine] = version, probe
        if version == m.UNKNOWN:
            self._first_probes[engine] = probe
        if engine in self.serving:
            self._holders[version].add(engine)
        self._advance(engine)

    def on_lost(self, engine: int) -> None:
        self._forget(engine)
        self.serving.discard(engine)
        if engine in self._group:
            self._group = []

    def _forget(self, engine: int) -> None:
        self.loading.discard(engine)
        if (version := self._holds.pop(engine, m.UNKNOWN)) in self._holders:
            self._holders[version].discard(engine)
            if not self._holders[version]:
                del self._holders[version]

    def _advance(self, engine: int) -> None:
        """Has an engine load the published version. Once it holds that, lets it serve and checks its weights."""
        if self._newest is None or self._coming is not None or engine in self.loading:
            return
        if self._holds[engine] != self.published:
            if not self.needs_learner:
                self.loading.add(engine)
                self._engines[engine].send(m.LoadWeights(self.published, self._newest.weights))
            return
        if engine not in self.serving:
            self.serving.add(engine)
            self._holders[self.published].add(engine)
            self.started |= len(self.serving) == len(self._engines)
            self._on_serving(engine)
        if (before_sync := self._first_probes.pop(engine, None)) is not None and self.published == 0:
            self._agreements[engine].begin(self._newest.probe, before_sync, self._probes[engine])
        if engine in self._probes:
            self.gap, warning = self._agreements[engine].check(self._newest.probe, self._probes.pop(engine))
            self._on_checked(self.published, engine, self.gap, warning)
