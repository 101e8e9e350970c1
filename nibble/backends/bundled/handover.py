"""Follows new weights from the learner, through the shared buffer, to the engines, and checks that they arrived."""

from nibble.backends.bundled import messages as m
from nibble.backends.bundled.agreement import Agreement
from nibble.backends.bundled.crew import LEARNER, Crew
from nibble.backends.bundled.journal import Journal

_LOADING = -1


class Handover:
    def __init__(self, crew: Crew, journal: Journal) -> None:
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
        self.published = version
        if version:  # the engines load version 0 for themselves
            for engine in self._crew.engines:
                engine.send(m.Load(version))
        self._probed(LEARNER, probe)

    def was_loaded(self, engine: int, version: int, probe: m.Floats) -> None:
        self._loaded[engine] = version
        self._probed(engine, probe)

    def _probed(self, sender: int, probe: m.Floats) -> None:
        self._probes[sender] = probe
        if len(self._probes) <= len(self._loaded):
            return
        for engine, agreement in enumerate(self._agreements):
            gap, warning = agreement.check(self._probes[LEARNER], self._probes[engine])
            self._journal.recorder.event("weights", step=self.published, engine=engine, logprob_gap=gap)
            if warning:
                self._journal.tell("warning", self.published, warning)
        self._probes.clear()
