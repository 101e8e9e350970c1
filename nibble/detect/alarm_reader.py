"""Computes a run's alarms and warnings from its ledger, reading each entry once. The run may be live or a copy."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nibble.core.endings import last_line
from nibble.core.errors import ConfigError, LedgerError
from nibble.core.ledger import disk
from nibble.core.ledger.columns import Kind, has_label, numbers
from nibble.core.ledger.manifests import DETECTOR, Seal, SessionStart
from nibble.core.ledger.readback import is_evaluation
from nibble.core.ledger.reader import Reader, StoredBatch
from nibble.core.ledger.timeline import Timeline
from nibble.core.outcomes import Outcome
from nibble.core.secrets import redact
from nibble.detect.alarms import WARNING_KINDS, Alarm, AlarmKind
from nibble.detect.commands import rollback_command
from nibble.detect.damage import Cost, Damage
from nibble.detect.health import HealthWatch
from nibble.detect.health.tables import TEXT_COLUMNS
from nibble.detect.positions import step_of
from nibble.detect.scopes import Scopes
from nibble.detect.scopes_v1 import ScopesV1
from nibble.detect.session_monitor import SessionMonitor
from nibble.detect.silence import SilenceWatch

_ERROR_LENGTH = 300  # characters of the example error that an alarm quotes
OF_AN_EVALUATION = "this run is an evaluation, and the monitor reads only training rollouts"


def time_if_live(reader: Reader) -> float | None:
    """Returns the current Unix time if a process is writing the run of `reader`, for `AlarmReader.alarms`."""
    return time.time() if not reader.history.seal and disk.is_held(disk.rank_lock(reader.folder.parent, 0)) else None


class AlarmReader:
    def __init__(
        self,
        reader: Reader,
        *,
        text: bool = True,
        instead: Mapping[str, float] | None = None,
        detector: int | None = None,
    ) -> None:
        """Prepares to compute alarms from the ledger of `reader`. Nothing is read until `catch_up` is called.

        If `text` is false, only alarms are looked for, and no warnings. `instead` overrides the run's own monitor
        settings by name, and `detector` the version of its rules. Raises ConfigError if there is no such version.
        """
        if detector is not None and detector not in range(1, DETECTOR + 1):
            raise ConfigError(f"detector: there is no version {detector!r}; give a number from 1 to {DETECTOR}")
        self.reader = reader
        self.entries = 0  # how many have been read
        self._text, self._detector = text, detector
        self._instead = {name: repr(float(value)) for name, value in (instead or {}).items()}
        self._timeline = Timeline(reader.history)
        self._damage, self._health = Damage(self._timeline), HealthWatch()
        self._sessions: list[tuple[SessionStart, SessionMonitor, SilenceWatch]] = []
        self._settings: dict[str, Any] = {}
        self._alarms: list[Alarm] | None = None  # kept until another entry is read

    @property
    def sealed(self) -> bool:
        return self.reader.history.seal is not None

    @property
    def detector(self) -> int:
        """The version of the rules: the one that was asked for, or else the one that the run began with."""
        return self._detector or self.reader.history.start.monitor.detector

    def catch_up(self, after_each: Callable[[], None] = lambda: None) -> bool:
        """Feeds the detectors the ledger entries that are new in the reader, and returns whether there were any.

        It does not advance the reader. `after_each` is called after each entry. Raises LedgerError if the run was
        recorded for a later version of the detector.
        """
        history = self.reader.history
        entries = history.entries[history.place_of(self.entries) :]
        for entry in entries:
            self._alarms = None
            if isinstance(entry, SessionStart):
                self._open(entry)
            elif entry.first_index >= self.entries:
                self._read(self.reader.batch_of(entry.index))
            elif entry.index > self.entries:  # a compaction, of which some commits have been read and some not
                self._read(replace(self.reader.batch_of(entry.index), since=self.entries))
            if isinstance(entry, Seal):
                self._close()
            self.entries = entry.index + 1
            after_each()
        return bool(entries)

    def alarms(self, now: float | None = None) -> list[Alarm]:
        """Returns all alarms, in the order in which they were raised.

        Given the current Unix time as `now`, it adds an alarm if an unsealed run has written nothing for too long.
        """
        if self._alarms is None:
            self._alarms = []
            for number, (_, session, silence) in enumerate(self._sessions, 1):
                self._alarms += [self._with_damage(number, env, alarm) for env, alarm in session.alarms()]
                self._alarms += [self._with_v1_checkpoint(number, alarm) for alarm in silence.alarms]
        found, (_, session, silence) = list(self._alarms), self._sessions[-1]
        if now is not None and not self.sealed and (silent := silence.at(now, session.step)):
            found.append(silent)
        return sorted(found, key=lambda alarm: (alarm.entry + (alarm.kind == AlarmKind.SILENCE) / 2, alarm.step))

    def warnings(self) -> list[Alarm]:
        found = self._health.warnings() + [w for _, session, _ in self._sessions for w in session.hacking_warnings()]
        return sorted(found, key=lambda warning: (warning.entry, warning.step))

    def polluted_steps(self) -> list[int]:
        """Returns the updates in the run's present weights that were made during a `failures` or `grader` incident."""
        return sorted({step for cost in self._costs() for step in cost.polluted})

    def rolled_back_updates(self) -> int:
        """Returns how many updates were made during an incident, and have since been undone."""
        return len({update for cost in self._costs() for update in cost.undone})

    def coverage(self) -> dict[str, str | None]:
        """Returns, for each kind of alarm and warning, None if it was looked for, and otherwise the reason why not."""
        history = self.reader.history
        canaries = any(session.graders for _, session, _ in self._sessions)
        alarms = {
            AlarmKind.FAILURES.value: None if Kind.ROLLOUT in history.totals.records else "no rollout is recorded",
            AlarmKind.GRADER.value: None if canaries else "no answers were graded again as canaries",
            AlarmKind.SILENCE.value: "an imported run has no live record" if history.start.imported else None,
        }
        if is_evaluation(self.reader, self._settings):
            kinds = (AlarmKind.FAILURES.value, AlarmKind.GRADER.value, *WARNING_KINDS)
            return alarms | dict.fromkeys(kinds, OF_AN_EVALUATION)
        if not self._text:
            return alarms | dict.fromkeys(WARNING_KINDS, "warnings were not computed")
        if self.detector > 1:
            return alarms | self._health.coverage()
        hacking = {AlarmKind.HACKING.value: "text is withheld" if self.reader.withheld else None}
        return alarms | dict.fromkeys(WARNING_KINDS, "detector version 1 does not look for it") | hacking

    def posteriors(self) -> list[tuple[int, float]]:
        """Returns (step, the probability that the environment was broken then) for each step that was not undone."""
        found: dict[int, float] = {}
        for _, session, _ in self._sessions:
            found |= session.posteriors(latest=session is self._sessions[-1][1])
        return sorted(found.items())

    def clean_step(self) -> int:
        return self._sessions[-1][1].clean_step()

    def suspect_steps(self) -> tuple[int, ...]:
        return self._sessions[-1][1].suspect_steps()

    def was_ended_by_resume(self, alarm: Alarm) -> bool:
        """Returns whether one of `alarms` is over only because the run was resumed, and not because it recovered."""
        earlier = (found for _, session, _ in self._sessions[:-1] for _, found in session.alarms())
        return any(found.active and (found.entry, found.cause) == (alarm.entry, alarm.cause) for found in earlier)

    def _costs(self) -> list[Cost]:
        return [session.cost(alarm) for _, session, _ in self._sessions for _, alarm in session.alarms()]

    def _open(self, entry: SessionStart) -> None:
        if self.detector > DETECTOR:
            raise LedgerError(
                f"this run's alarms are those of detector {self.detector}, and this nibble has "
                f"detector {DETECTOR}; upgrade nibble"
            )
        rule = entry.monitor.model_copy(update=self._instead)
        terms = float(rule.alarm), float(rule.healthy), self._error_text
        scopes: Scopes | ScopesV1 = ScopesV1(*terms) if self.detector == 1 else Scopes(*terms)
        before = None
        if self._sessions:
            self._close()
            start, earlier, _ = self._sessions[-1]
            if isinstance(scopes, Scopes) and isinstance(earlier.scopes, Scopes):
                scopes.take_over(earlier.scopes, changed=start.config != entry.config)
                before = earlier
        self._damage.begin_session()
        session = SessionMonitor(scopes, float(rule.alarm), entry.world_size, self._timeline, self._damage, before)
        silence = SilenceWatch(float(rule.silence), entry.written_at.timestamp(), entry.index)
        self._sessions.append((entry, session, silence))
        self._settings = _settings(self.reader.data(entry.config.file))
        if self._watches_health:
            self._health.open_session(self._settings, entry.world_size)

    def _close(self) -> None:
        self._sessions[-1][1].end()
        if self._watches_health:
            self._health.close()

    @property
    def _watches_health(self) -> bool:
        return self._text and self.detector > 1

    def _read(self, stored: StoredBatch) -> None:
        facts = self.reader.facts(stored)
        entries, times = stored.commits(facts)
        _, session, silence = self._sessions[-1]
        silence.read(entries, times, partial(_step_before, facts, session.step))

        def text() -> pa.Table | None:
            return self.reader.text(stored.batch, facts, TEXT_COLUMNS)

        wanted = self._text and self.detector == 1 and Kind.ROLLOUT in stored.batch.counts.records
        session.read(facts, text() if wanted else None, entries)
        if self._watches_health:
            self._health.read(facts, text, entries)

    def _error_text(self, entry: int, id: int) -> str | None:
        stored = self.reader.batch_of(entry)
        text = self.reader.text(stored.batch, self.reader.facts(stored, ["commitment"]), ["error"])
        rows = [] if text is None else text.filter(pc.field("id") == id).to_pylist()
        error = rows[0].get("error") if rows else None
        return None if error is None else redact(last_line(error))[:_ERROR_LENGTH] or "no message"

    def _with_damage(self, sessions: int, env: str | None, found: Alarm) -> Alarm:
        """Returns an alarm as users see it: with steps in place of positions, what it cost, and how to undo that.

        The alarm is from the last of the run's first `sessions` sessions, and `env` is that of its canaries.
        """
        session, until = self._sessions[sessions - 1][1], found.until_step or 0
        cost = session.cost(found)
        alarm = replace(
            found,
            step=step_of(found.step),
            since_step=step_of(found.since_step),
            until_step=step_of(cost.until),
            active=found.active and sessions == len(self._sessions),
            polluted_updates=len(cost.polluted),
        )
        if isinstance(session.scopes, ScopesV1):
            steps = range(alarm.since_step, step_of(until) + 1)
            sizes = (size for at, size in session.sizes[env].items() if step_of(at) in steps)
            alarm = replace(alarm, updates=sum(step in steps for step in session.updates))
            alarm = self._with_v1_checkpoint(sessions, alarm)
        else:
            sizes = (size for at, size in session.sizes[env].items() if found.since_step <= at <= until)
            alarm = replace(alarm, updates=len(cost.polluted + cost.undone), effect=self._damage.effect(found, cost))
            if (onset := session.onset(found)) is not None:
                saved = self._damage.checkpoint_before(found, onset)
                alarm = replace(alarm, checkpoint=saved and saved.folder, from_step=saved.step if saved else 0)
        if alarm.from_step is not None:
            finished = self.reader.history.status == "finished"
            alarm = replace(alarm, command=rollback_command(self._settings, alarm.from_step, finished=finished))
        return alarm if alarm.rollouts is not None else replace(alarm, rollouts=sum(sizes))

    def _with_v1_checkpoint(self, sessions: int, alarm: Alarm) -> Alarm:
        """Names the newest checkpoint before the alarm's first bad step, in the run's first `sessions` sessions."""
        if self.detector > 1:
            return alarm
        saved = (pair for _, session, _ in self._sessions[:sessions] for pair in session.checkpoints.items())
        step, folder = max((pair for pair in saved if pair[0] < alarm.since_step), default=(0, None))
        return replace(alarm, checkpoint=folder, from_step=None if alarm.posterior is None else step)


def _step_before(facts: pa.Table, earlier: int, row: int) -> int:
    """Returns the step of the last rollout or step record in `facts` before `row`, or `earlier` if there is none."""
    training = has_label(facts, "kind", [Kind.ROLLOUT, Kind.STEP]) & ~has_label(facts, "outcome", [Outcome.CANCELLED])
    rows = np.flatnonzero(training[:row])
    return int(numbers(facts, "step")[rows[-1]]) if len(rows) else earlier


def _settings(manifest: bytes) -> dict[str, Any]:
    """Returns the settings in a config fingerprint's manifest, or none if it is not one."""
    try:
        return dict(json.loads(manifest)["settings"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}
