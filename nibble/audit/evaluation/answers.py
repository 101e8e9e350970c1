"""Reads one evaluation from a verified ledger: its signed figures, and its rollouts by prompt."""

import contextlib
import functools
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from nibble.audit.logged_values import number, setting
from nibble.audit.query.sql import database
from nibble.audit.stored_run import StoredRun
from nibble.audit.verify.fingerprints import read_config
from nibble.core.errors import ConfigError
from nibble.core.ledger.columns import Kind
from nibble.core.ledger.readback import is_evaluation, read_records
from nibble.core.ledger.reader import Reader

_EVALS = "from evals order by step"
_ROLLOUTS = """select id, group_id::varchar as group_id, env, prompt, reference, json_columns, outcome, reward,
    completion_tokens, error from eval_rollouts
    where step = {step} and outcome != 'cancelled' and reason is distinct from 'superseded' order by id"""

Row = dict[str, Any]


@dataclass(frozen=True)
class Answers:
    place: str  # the run's path or address
    reader: Reader
    figures: Row  # its row of the table `evals`
    threshold: float  # an answer is right when its reward is at least this
    rollouts: list[Row]

    @property
    def groups(self) -> list[list[Row]]:
        """The rollouts of each prompt."""
        groups = defaultdict(list)
        for rollout in self.rollouts:
            group = rollout["group_id"] or rollout["prompt"] or rollout["id"]
            groups[rollout["env"], group].append(rollout)
        return list(groups.values())


def read_answers(run: StoredRun, step: int | None) -> Answers:
    """Verifies a run and returns its evaluation of `step`, or its last. Raises ConfigError if it has no such one."""
    return answers_in(run._verified("read"), str(run._location.place), step)


def answers_in(reader: Reader, place: str, step: int | None) -> Answers:
    """Does what `read_answers` does, for a ledger that is verified already and was read from `place`."""
    evals, config = {row["step"]: row for row in rows(reader, _EVALS)}, read_config(reader)
    if not evals and is_evaluation(reader, config):
        raise ConfigError(
            f"{place} has not answered every prompt, so it has no results; `nibble view` shows its answers"
        )
    if not evals:
        raise ConfigError(f"{place} has no finished evaluation; make one with `nibble eval`, or set eval.dataset")
    if step is not None and step not in evals:
        raise ConfigError(f"{place} has no evaluation of step {step!r}; choose among {', '.join(map(str, evals))}")
    figures = evals[max(evals) if step is None else step]
    rollouts = rows(reader, _ROLLOUTS.format(step=int(figures["step"])))
    if setting(config, "backend") == "bundled":  # it makes an evaluation that was cut off again, from the start
        rollouts = rollouts[-int((number(figures["samples"]) or 0) + (number(figures.get("failed")) or 0)) :]
    threshold = number(setting(evaluation_settings(reader)[figures["step"]], "eval", "threshold"))
    return Answers(place, reader, figures, 1.0 if threshold is None else threshold, rollouts)


def evaluation_settings(reader: Reader) -> dict[int, dict[str, Any]]:
    """Returns, by step, the settings under which each evaluation was made. A resume may have changed them since."""
    config = functools.cache(functools.partial(read_config, reader))
    ends = (record.facts for stored in reader.batches for record in read_records(reader, stored, [Kind.EVAL]))
    return {end["step"]: config(reader.history.session_of(end["id"])) for end in ends}


def rows(reader: Reader, query: str) -> list[Row]:
    with database(reader, query) as db:
        found: list[Row] = db.sql(query).to_arrow_table().to_pylist()
    return found


def text_of(rollout: Row, column: str) -> str | None:
    """Returns a rollout's prompt or completion as text. Of chat messages, it joins all but the system's."""
    text: str | None = rollout[column]
    if text is not None and column in (rollout["json_columns"] or "").split(","):
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # any JSON can be logged
            return "\n".join(str(each["content"]) for each in json.loads(text) if each["role"] != "system")
    return text
