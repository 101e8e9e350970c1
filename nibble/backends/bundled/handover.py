"""Follows new weights from the learner, through the shared buffer, to the engines, and checks that they arrived."""

from nibble.backends.bundled import messages as m
from nibble.backends.bundled.agreement import Agreement
from nibble.backends.bundled.crew import Crew
from nibble.backends.bundled.journal import Journal

_LOADING = -1


class Handover:
    def __init__(self, crew: Crew, journal: Journal, first: int) -> None:
        """`first` is the version that the learner starts with."""
        self.gap = 0.0  # between engine and learner, at the last check
        self._oldest = [first] * len(crew.engines)
        self._probe: m.Floats | None = None  # the learner's
        self.published = _LOADING  # the version in the buffer
        self._crew, self._journal = crew, journal
        self._loaded = [_LOADING] * len(crew.engines)
        self._probes: dict[int, m.Floats] = {}
        self._agreements = [Agreement() for _ in crew.engines]

    @property
    def version(self) -> int:
        """The oldest that an engine holds. Negative until everything has loaded."""
        return min(self.published, *self._loaded)

    @property
    def buffer_free(self) -> bool:
        return self.version == self.published

    def was_published(self, version: int, probe: m.Floats) -> None:
        self.published, self._probe = version, probe
        for engine in range(len(self._loaded)):
            self._load(engine)
            self._compare(engine)

    def was_loaded(self, engine: int, version: int, probe: m.Floats) -> None:
        if version >= self._oldest[engine]:  # an engine starts with version 0, wherever the run stands
            self._loaded[engine], self._probes[engine] = version, probe
            self._compare(engine)

    def was_replaced(self, engine: int) -> None:
        self._loaded[engine], self._oldest[engine] = _LOADING, max(self._oldest[engine], self.published)
        self._probes.pop(engine, None)
        self._load(engine)

    def _load(self, engine: int) -> None:
        if self.published > 0:
            self._crew.engines[engine].send(m.Load(self.published))

    def _compare(self, engine: int) -> None:
        if self._probe is None or self._loaded[engine] != self.published or engine not in self._probes:
            return
        self.gap, warning = self._agreements[engine].check(self._probe, self._probes.pop(engine))
        self._journal.recorder.event("weights", step=self.published, engine=engine, logprob_gap=self.gap)
        if warning:
            self._journal.tell("warning", self.published, warning)
