"""Reads a ledger for replay: an index of its rollouts, its updates and its evaluations, and their text on demand.

A rewind makes a version number ambiguous, so each set of weights that the run ever had is a *node*, numbered in the
order in which it was made. Node 0 is the base model. An *attempt* is the records from one rewind to the next.
"""

import bisect
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nibble.core.ledger.columns import Kind, column, numbers
from nibble.core.ledger.readback import StoredRecord, as_logged, read_records
from nibble.core.ledger.reader import Reader
from nibble.replay.terms import Terms, read_terms, section

Ints = NDArray[np.int64]

BASE = 0
_ROLLOUTS = (Kind.ROLLOUT, Kind.EVAL_ROLLOUT)
_KINDS = (*_ROLLOUTS, Kind.SETTLEMENT, Kind.STEP, Kind.EVAL, Kind.REWIND, Kind.EVENT)
_LISTS = ("token_ids", "token_logprobs", "token_versions", "prompt_token_ids")
_FIELDS = ("draw", "answer_index", "recomputed_at", "prompt_tokens", "prompt_token_ids", "turns", "tool_calls")
_OPEN_BATCHES = 8


@dataclass(eq=False, slots=True)
class Rollout:
    """The facts of a rollout of training or of an evaluation, as its latest settlement left them."""

    id: int
    is_eval: bool
    step: int
    group: object
    env: str | None
    outcome: str
    reward: float | None
    length: int | None  # the tokens that it claims the model wrote
    fields: dict[str, Any]
    batch: int  # its place in the reader's batches
    has_text: bool  # in the ledger as it was signed; this copy may withhold it
    has_prompt: bool  # its own row has the prompt's tokens
    session: int
    attempt: int = 0
    settled: int | None = None  # the id of its settlement
    trained: bool = False
    advantage: float | None = None
    reason: str | None = None
    staleness: int | None = None

    def number(self, name: str) -> int | None:
        """Returns an extra field if it is a whole number from 0 up, and otherwise None."""
        value = self.fields.get(name)
        return value if type(value) is int and value >= 0 else None


@dataclass(eq=False)
class Update:
    node: int
    parent: int
    step: int
    id: int  # of the record that ended its step
    session: int
    groups: list[list[Rollout]] = field(default_factory=list)  # in the order in which the learner got them


@dataclass(frozen=True)
class Evaluation:
    step: int
    session: int
    claimed: dict[str, Any]
    rollouts: list[Rollout]


@dataclass(frozen=True)
class Text:
    prompt: Any
    completion: Any
    tokens: Ints | None
    logprobs: NDArray[np.float64] | None
    versions: Ints | None
    prompt_tokens: Ints | None


class Ledger:
    def __init__(self, reader: Reader) -> None:
        """Reads the facts of the verified run of `reader`. Raises `LedgerError` if its settings are not valid."""
        self.reader, self.status = reader, reader.history.status
        self.rollouts: list[Rollout] = []
        self.model_files: dict[str, Any] = {}  # the digests of the base model's files, by name
        self.rewinds: list[tuple[int, int]] = []  # the id of each, and the step that it went back to
        self.trials: defaultdict[int, list[object]] = defaultdict(list)  # by session, each vLLM server's trial draws
        self._session = reader.history.session_of
        self._table = functools.lru_cache(_OPEN_BATCHES)(self._read_table)
        ends, events = self._read_records()
        self.terms: list[Terms] = [
            read_terms(reader.data(session.start.config.file), events.get(number, {}))
            for number, session in enumerate(reader.history.sessions)
        ]
        self.bundled = all(terms.bundled for terms in self.terms)
        self.groups: defaultdict[tuple[object, ...], list[Rollout]] = defaultdict(list)
        for rollout in self.rollouts:
            rollout.attempt = self._attempt(rollout.id)
            self.groups[self.group_key(rollout)].append(rollout)
        self.updates: dict[int, Update] = {}  # by node
        self.lines: list[list[int]] = [[BASE]]  # for each attempt, the node of each version
        self.misplaced: list[int] = []  # steps that ended, or were gone back to, out of order
        if self.bundled:
            self._follow_updates([record for record in ends if record.facts["kind"] in (Kind.STEP, Kind.REWIND)])
        self.evaluations = self._evaluations([record for record in ends if record.facts["kind"] == Kind.EVAL])

    def group_key(self, rollout: Rollout) -> tuple[object, ...]:
        """Returns what the rollouts of one group share. Only the bundled trainer's group ids outlast a step."""
        step = None if self.bundled and not rollout.is_eval else rollout.step
        return rollout.attempt, rollout.is_eval, step, rollout.group

    def text(self, rollout: Rollout) -> Text | None:
        """Returns a rollout's text and tokens, or None if this copy of the run does not have them."""
        table, rows = self._table(rollout.batch)
        if table is None or (row := rows.get(rollout.id)) is None:
            return None
        cells = {name: array[row] for name in table.column_names if (array := column(table, name)) is not None}
        lists: list[Any] = [
            cells[name].values.to_numpy() if name in cells and cells[name].is_valid else None for name in _LISTS
        ]
        logged = rollout.fields.get("prompt_token_ids")  # format 1 has no column for it
        if lists[3] is None and type(logged) is list and all(type(n) is int and abs(n) < 2**63 for n in logged):
            lists[3] = np.array(logged, np.int64)
        strings = {name: cell.as_py() for name, cell in cells.items() if name not in _LISTS}
        return Text(as_logged(strings, "prompt"), as_logged(strings, "completion"), *lists)

    def _read_table(self, batch: int) -> tuple[pa.Table | None, dict[int, int]]:
        stored, wanted = self.reader.batches[batch], ["id", "prompt", "completion", "json_columns", *_LISTS]
        table = self.reader.text(stored.batch, self.reader.facts(stored, ["commitment"]), wanted)
        if table is None:
            return None, {}
        table = table.select([name for name in wanted if name in table.column_names]).combine_chunks()
        return table, {id: row for row, id in enumerate(numbers(table, "id").tolist())}

    def _read_records(self) -> tuple[list[StoredRecord], dict[int, dict[str, Any]]]:
        """Fills in the rollouts and the rewinds. Returns the other records in order, and each session's setup."""
        ends: list[StoredRecord] = []
        settlements: dict[object, dict[str, Any]] = {}
        events: dict[int, dict[str, Any]] = {}
        for batch, stored in enumerate(self.reader.batches):
            for record in read_records(self.reader, stored, _KINDS):
                facts = record.facts
                if facts["kind"] in _ROLLOUTS:
                    self.rollouts.append(self._rollout(record, batch))
                elif facts["kind"] == Kind.SETTLEMENT:
                    if facts["id"] > settlements.get(facts.get("rollout"), {}).get("id", -1):
                        settlements[facts.get("rollout")] = facts
                elif facts["kind"] != Kind.EVENT:
                    ends.append(record)
                elif facts.get("name") in ("placement", "setup"):
                    events.setdefault(self._session(facts["id"]), record.fields)
                elif facts.get("name") == "sampler":
                    self.trials[self._session(facts["id"])].append(record.fields.get("draws"))
                elif facts.get("name") == "base_model":
                    self.model_files = section(record.fields, "files") or self.model_files
        self.rollouts.sort(key=lambda rollout: rollout.id)
        for rollout in self.rollouts:
            if not rollout.is_eval and (settled := settlements.get(rollout.id)):
                rollout.settled = settled["id"]
                _settle(rollout, settled)
        ends.sort(key=lambda record: record.facts["id"])
        self.rewinds = [(r.facts["id"], r.facts["step"]) for r in ends if r.facts["kind"] == Kind.REWIND]
        return ends, events

    def _rollout(self, record: StoredRecord, batch: int) -> Rollout:
        facts, (table, rows) = record.facts, self._table(batch)
        prompts = None if table is None or facts["id"] not in rows else column(table, "prompt_token_ids")
        rollout = Rollout(
            id=facts["id"],
            is_eval=facts["kind"] == Kind.EVAL_ROLLOUT,
            step=facts["step"],
            group=facts.get("group_name") or facts.get("group_id"),
            env=facts.get("env"),
            outcome=facts["outcome"],
            reward=facts.get("reward"),
            length=facts.get("completion_tokens"),
            fields={name: record.fields[name] for name in _FIELDS if name in record.fields} | {"time": facts["time"]},
            batch=batch,
            has_text=facts.get("commitment") is not None,
            has_prompt="prompt_token_ids" in record.fields or bool(prompts and prompts[rows[facts["id"]]].is_valid),
            session=self._session(facts["id"]),
        )
        _settle(rollout, facts)
        return rollout

    def _attempt(self, id: int) -> int:
        return bisect.bisect(self.rewinds, id, key=lambda rewind: rewind[0])

    def _follow_updates(self, records: list[StoredRecord]) -> None:
        """Makes a node of each step's end, with the groups that it was given."""
        taken = defaultdict(list)
        for (attempt, is_eval, *_), group in self.groups.items():
            given = [rollout for rollout in group if rollout.trained or rollout.reason == "skipped"]
            if given and not is_eval:
                taken[attempt, given[0].step].append(sorted(group, key=_settled_at))
        for record in records:
            id, step, line = record.facts["id"], record.facts["step"], self.lines[-1]
            if record.facts["kind"] == Kind.REWIND:
                self.misplaced += [step] * (not 0 <= step < len(line))
                self.lines.append(line[: max(0, step) + 1])
            elif step != len(line):
                self.misplaced.append(step)
            else:
                groups = sorted(taken[len(self.lines) - 1, step], key=lambda group: _settled_at(group[0]))
                node = len(self.updates) + 1
                self.updates[node] = Update(node, line[-1], step, id, self._session(id), groups)
                line.append(node)

    def _evaluations(self, records: list[StoredRecord]) -> list[Evaluation]:
        """Returns the evaluations that count: the last of each step, unless a rewind has undone it."""
        rollouts, latest = defaultdict(list), {}
        for rollout in self.rollouts:
            if rollout.is_eval:
                rollouts[rollout.attempt, rollout.step].append(rollout)
        for record in records:
            id, step = record.facts["id"], record.facts["step"]
            if not self.is_undone(id, step):
                latest[step] = Evaluation(step, self._session(id), record.fields, rollouts[self._attempt(id), step])
        return [latest[step] for step in sorted(latest)]

    def is_undone(self, id: int, step: int) -> bool:
        """Returns whether the run went back to before `step` after the record `id` was written."""
        return any(back_to < step for _, back_to in self.rewinds[self._attempt(id) :])


def _settle(rollout: Rollout, facts: dict[str, Any]) -> None:
    rollout.step, rollout.trained, rollout.reason = facts["step"], bool(facts.get("trained")), facts.get("reason")
    rollout.advantage, rollout.staleness = facts.get("advantage"), facts.get("staleness")


def _settled_at(rollout: Rollout) -> int:
    return rollout.id if rollout.settled is None else rollout.settled
