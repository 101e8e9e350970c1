"""Feeds a run's records to the rules of training health, and gives one warning for each episode that they find."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nibble.core.ledger.columns import Kind
from nibble.core.ledger.readback import evaluation_prompts
from nibble.core.ledger.timeline import Rewind
from nibble.detect.alarms import Alarm
from nibble.detect.health import answer_rules, signal_rules, stability_rules
from nibble.detect.health.answers import Answer
from nibble.detect.health.coverage import coverage
from nibble.detect.health.hacking import HackingRule
from nibble.detect.health.limits import find_limit
from nibble.detect.health.steps import OpenStep, OpenSteps
from nibble.detect.health.summaries import summarize
from nibble.detect.health.tables import Records
from nibble.detect.health.trends import Finding, Trends

_RULES: dict[str, Callable[[Trends], Finding | None]] = {
    "entropy": signal_rules.entropy,
    "length": answer_rules.length,
    "truncation": answer_rules.truncation,
    "repetition": answer_rules.repetition,
    "no_signal": signal_rules.no_signal,
    "mismatch": stability_rules.mismatch,
    "diverging": stability_rules.diverging,
}
_RUN = "run"
_QUIET = 50  # steps without a sign, after which its return is a new episode
_MOST_ENVS = 256  # that are watched for hacking


@dataclass
class _Episode:
    since_step: int
    last_step: int  # at which its sign was seen
    quiet: int = 0  # steps judged since then


class HealthWatch:
    """Looks for signs of bad training in one run, across all its sessions."""

    def __init__(self) -> None:
        self._rewinds: list[Rewind] = []  # those read so far, so that warnings do not depend on where tables end
        self._trends = Trends()
        self._open = OpenSteps(1, in_order=True)
        self._hacking: dict[str | None, HackingRule] = {}
        self._episodes: dict[tuple[str, str], _Episode] = {}  # by kind and scope
        self._warnings: list[Alarm] = []
        self._entry = 0  # of the latest record
        self._last_id = -1  # of the latest step that was judged
        self._resumed = False  # whether no step has been judged since the session began
        self._test: object = None  # what the evaluations so far have measured

    def open_session(self, settings: Mapping[str, Any], world_size: int) -> None:
        """Begins the run, or a resume of it. `settings` is the run's config, of any shape."""
        self.close()
        self._trends.limit = find_limit(settings)
        if isinstance(settings, Mapping) and (test := _test_of(settings)) != self._test:
            self._test, self._trends.evaluations = test, []  # accuracies on two different tests show no fall
        self._open = OpenSteps(world_size, in_order=not (isinstance(settings, Mapping) and "imported" in settings))
        self._resumed = True

    def read(self, facts: pa.Table, text: Callable[[], pa.Table | None], entries: NDArray[np.int64]) -> None:
        """Reads the next records, in the order in which they were committed. `entries` has each one's ledger entry.

        `text` loads their prompts and answers, or returns None. It is called at most once, and only if needed.
        """
        if not len(facts):
            return
        records = Records(facts, text, self._trends.limit.tokens)
        for first, end in records.spans():
            if (start := self._first_kept(records, first, end)) < end:
                self._entry = int(entries[start])
                self._read_span(records, start, end)
        for step in self._open.steps.values():
            step.collect(records)
        self._entry = int(entries[-1])

    def close(self) -> None:
        """Judges the steps that have not ended, at a seal or before a resume."""
        for step in self._open.finish_all():
            self._judge(step)

    def warnings(self) -> list[Alarm]:
        """Returns the warnings in the order in which they were raised. A rewind takes none back."""
        return list(self._warnings)

    def coverage(self) -> dict[str, str | None]:
        """Returns None for each kind of warning that could be looked for, and otherwise the reason why not."""
        judged_hacking = any(rule.judged for rule in self._hacking.values())
        found_gap = any(warning.kind == "eval_gap" for warning in self._warnings)
        return coverage(self._trends, judged_hacking=judged_hacking, found_gap=found_gap)

    def _first_kept(self, records: Records, start: int, end: int) -> int:
        """Returns the first row of a span that no rewind has undone, or `end`.

        Another rank's records from before a rewind can be committed after it.
        """
        undone = [rewind.id for rewind in self._rewinds if records.steps[start] > rewind.step]
        return start + int(np.searchsorted(records.ids[start:end], max(undone))) if undone else start

    def _read_span(self, records: Records, start: int, end: int) -> None:
        kind, step, rank = records.kind(start), int(records.steps[start]), int(records.ranks[start])
        last_id = int(records.ids[end - 1])
        if kind == Kind.REWIND:
            self._rewind(Rewind(last_id, step))
        elif kind == Kind.ROLLOUT:
            self._judge_all(self._open.before_rollouts(rank, step), records)
            self._open.at(step, last_id).spans.append((start, end))
        elif kind == Kind.STEP:
            self._open.at(step, last_id).add_metrics(rank, records.metrics(start))
            self._judge_all(self._open.after_end(rank, step), records)
        elif self._trends.add_evaluation(step, records.metrics(start)):
            self._report("eval_gap", _RUN, step, stability_rules.eval_gap(self._trends))

    def _rewind(self, rewind: Rewind) -> None:
        self._rewinds = [old for old in self._rewinds if old.id > rewind.id or old.step < rewind.step] + [rewind]
        self._open.rewind(*rewind)
        if self._last_id < rewind.id:
            self._keep_through(rewind.step)

    def _keep_through(self, step: int) -> None:
        self._trends.keep_through(step)
        for rule in self._hacking.values():
            rule.keep_through(step)
        self._episodes = {key: episode for key, episode in self._episodes.items() if episode.since_step <= step}
        for episode in self._episodes.values():
            episode.last_step = min(episode.last_step, step)

    def _judge_all(self, steps: Iterable[OpenStep], records: Records) -> None:
        for step in steps:
            step.collect(records)
            self._judge(step)

    def _judge(self, step: OpenStep) -> None:
        summary, trends = summarize(step), self._trends
        last = trends.latest[-1] if trends.latest else None
        if last is None or step.step > last.step:
            trends.add(summary)
        elif self._resumed or (step.step < last.step and step.ended and bool(step.size) == bool(last.size)):
            self._keep_through(step.step - 1)  # the loop went back without logging a rewind
            trends.add(summary)
        elif step.step == last.step and step.ended and not step.size:
            trends.add_values(step.step, summary.values, last.weights)  # more metrics, from a second `end_step`
        else:
            return  # stragglers of a step that has been judged
        self._resumed, self._last_id = False, step.last_id
        for episode in self._episodes.values():
            episode.quiet += 1
        for kind, rule in _RULES.items():
            self._report(kind, _RUN, step.step, rule(trends))
        self._look_for_hacking(step)

    def _look_for_hacking(self, step: OpenStep) -> None:
        by_env: defaultdict[str | None, list[Answer]] = defaultdict(list)
        for answer in step.answers:
            if answer.characters >= 0:
                by_env[answer.env].append(answer)
        for env, answers in by_env.items():
            if env not in self._hacking and len(self._hacking) < _MOST_ENVS:
                self._hacking[env] = HackingRule()
            if env in self._hacking:
                scope = _RUN if env is None else f"env:{env}"
                self._report("hacking", scope, step.step, self._hacking[env].observe(step.step, answers))

    def _report(self, kind: str, scope: str, step: int, finding: Finding | None) -> None:
        """Raises a warning of `finding`, unless it goes on an episode that has had one."""
        if finding is None:
            return
        episode = self._episodes.get((kind, scope))
        if episode is not None and (episode.quiet <= _QUIET or finding.since_step <= episode.last_step):
            episode.last_step, episode.quiet = step, 0
            return
        self._episodes[kind, scope] = _Episode(finding.since_step, step)
        self._warnings.append(
            Alarm(step, scope, finding.since_step, None, finding.cause, kind, self._entry, examples=finding.examples)
        )


def _test_of(settings: Mapping[str, Any]) -> object:
    """Returns the prompts and the threshold that a config of `nibble.train` evaluates with."""
    section = settings.get("eval")
    return evaluation_prompts(settings), section.get("threshold") if isinstance(section, Mapping) else None
