"""Finds the rollouts whose text has some words in it, over a whole ledger and in any letter case."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nibble.audit.query.plan import Need
from nibble.audit.query.records import Feed, Records
from nibble.audit.query.tables import TABLES
from nibble.audit.scan.parts import column_of
from nibble.audit.scan.patterns import Pattern, matches, matching
from nibble.audit.scan.rollouts import Ints, Mask
from nibble.audit.transcripts.transcript import ReadMessages, message_reader
from nibble.core.ledger.columns import raw
from nibble.core.ledger.reader import Reader

# What a conversation's JSON has in it besides what was said. Only other words can be sought in the stored text itself.
_STRUCTURE = "role content system user assistant tool_calls tool_call_id call_ function type name arguments null"
_STRUCTURE += " reasoning_content thinking text true false tool_response"
# These tell that a hit does not begin inside an escape, as "now" does in `\nOwl`, and is not in the name of a field.
_ESCAPED, _NO_ESCAPE, _NO_KEY = "nrtbfuNRTBFU", r"(?:^|[^\\])", r'\w*(?:$|[^\w"]|"[^:])'


def find_words(reader: Reader, table: str, words: str, part: str | None) -> Ints:
    """Returns the ids of the rollouts of `table` that have `words` in one part, or with no `part` in any text."""
    regex = f"(?i){_escaped(words)}"
    if part:
        return find_pattern(reader, table, Pattern(regex, part))
    read = message_reader(reader)
    is_plain = re.fullmatch(r"[^\W\d][\w .!?'/-]*", words, re.ASCII) and words.lower() not in _STRUCTURE

    def has_words(batch: pa.RecordBatch) -> Mask:
        hits = matches(batch["reference"], regex) | matches(batch["error"], regex)
        for column, whole in (("prompt", "prompt"), ("completion", "all")):
            if is_plain:
                hits |= _has_plain_words(batch, column, words, Pattern(regex, whole), read)
            else:
                hits |= matching(Pattern(regex, whole), batch[column], batch["json_columns"], read)
        return hits

    return _passing(reader, table, ["prompt", "completion", "reference", "error"], has_words)


def find_pattern(reader: Reader, table: str, pattern: Pattern) -> Ints:
    column, read = column_of(pattern.part), message_reader(reader)
    return _passing(
        reader, table, [column], lambda batch: matching(pattern, batch[column], batch["json_columns"], read)
    )


def _escaped(words: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", words)


def _has_plain_words(batch: pa.RecordBatch, column: str, words: str, pattern: Pattern, read: ReadMessages) -> Mask:
    """Returns which rollouts have `words` in a column. Only one that may have them in JSON's own syntax is parsed."""
    stored = _escaped(words).replace("/", r"\\*/")  # some writers of JSON escape a slash
    found = _matches_once_each(batch[column], f"(?i){stored}", repeats=column == "prompt")
    if found.any():
        candidates = batch.filter(found)
        certain = matches(candidates[column], f"(?i){_NO_ESCAPE * (words[0] in _ESCAPED)}{stored}{_NO_KEY}")
        if len(doubtful := np.flatnonzero(~certain)):
            rest = candidates.take(doubtful)
            certain[doubtful] = matching(pattern, rest[column], rest["json_columns"], read)
        found[found] = certain
    return found


def _matches_once_each(texts: pa.Array, regex: str, *, repeats: bool) -> Mask:
    """Returns which `texts` match. If each `repeats` in its neighbours, as a group's prompt does, it is read once."""
    if not repeats or texts.null_count:
        return matches(texts, regex)
    runs = pc.run_end_encode(texts)
    return np.repeat(matches(runs.values, regex), np.diff(raw(runs.run_ends, np.int32), prepend=0))


def _passing(reader: Reader, table: str, columns: list[str], test: Callable[[pa.RecordBatch], Mask]) -> Ints:
    """Returns the ids of the rollouts that pass `test`, which is given these `columns` of one batch at a time."""
    records, names = Records(reader, TABLES[table].kind, Feed()), ["id", "json_columns", *columns]
    records.prepare(Need(tuple(names), is_read=False), names)
    return np.concatenate([np.zeros(0, np.int64), *records.map(lambda batch: raw(batch["id"], np.int64)[test(batch)])])
