"""Works out which of a dataset's columns is which, and makes a `Row` from a record."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nibble.core.errors import DatasetError
from nibble.core.tables import find_column, plain_name
from nibble.env.datasets.rows import SYSTEM_ROLES, Messages, Row, is_filled, list_in, read_prompt

_CONVERSATIONS = ("messages", "conversations", "conversation")
# In order of preference: DeepScaleR, for one, has both `answer` and a worked `solution`.
PROMPT_NAMES = (
    *("prompt", "messages", "problem", "question", "query", "instruction", "input", "task", "text"),
    *("question_content", "conversations", "conversation"),
)
REFERENCE_NAMES = ("reference", "answer", "ground_truth", "final_answer", "target", "label", "solution", "output")
_VERL = "reward_model.ground_truth"
_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
# A prompt is often incomplete without a column of one of these names.
_FOR_THE_MODEL = (
    *("context", "passage", "document", "choices", "options", "input", "instruction", "instructions", "question"),
    *("problem", "query", "a", "b", "c", "d", "option_a", "option_b", "option_c", "option_d"),
    *("hint", "tools", "image", "images", "audio", "video", "starter_code", *_SYSTEM_NAMES),
)
_SMALL = 200  # the most characters in a value that is recorded beside each rollout


@dataclass(frozen=True)
class Layout:
    """The names of the columns that have a meaning, in rows that have the same columns. A name may be a dotted path."""

    names: tuple[str, ...]  # of all the columns
    prompt: str
    reference: str | None
    system: str | None
    appended: tuple[str, ...]  # these are added to a prompt that is text
    renamed: Mapping[str, str]  # from a name that a reward asks for, to the column that it gets
    unshown: tuple[str, ...]  # these look meant for the model, and are not used

    @property
    def roles(self) -> dict[str, str]:
        """What each column that is used is used as, by the column's name."""
        named = {column: name for name, column in self.renamed.items()} | dict.fromkeys(self.appended, "in the prompt")
        main = ((self.prompt, "prompt"), (self.reference, "reference"), (self.system, "system message"))
        return {column: role for column, role in main if column} | named


@dataclass
class RowMaker:
    """Makes rows from records. It finds the layout once for each set of columns."""

    chosen: Mapping[str, str | None] = field(default_factory=dict)  # the setting `columns`
    system: str | None = None  # the setting `chat.system`
    lenient: bool = False  # a chosen column may be absent, as in an evaluation set from elsewhere
    layouts: dict[tuple[Any, ...], Layout] = field(default_factory=dict)

    def __call__(self, record: object, place: str) -> Row:
        """Returns the row for a record. Raises `DatasetError`, which names `place`, if it has no usable prompt."""
        columns = columns_of(record, place)
        layout = self.layout(columns, place)
        prompt = read_prompt(_cell(columns, layout.prompt), place)
        reference = layout.reference and _cell(columns, layout.reference)
        if isinstance(prompt, str):
            if plain_name(layout.prompt) in _CONVERSATIONS and prompt.lstrip().startswith("[{"):
                raise DatasetError(f"{place} has messages that cannot be read ({prompt!r:.60}); write them as JSON")
            for name in layout.appended:
                prompt += _addition(name, columns, prompt)
        elif prompt[-1]["role"] == "assistant":
            prompt, reference = _without_final_answer(prompt, reference, layout, place)
        if not isinstance(prompt, str) and not any(is_filled(m["content"]) for m in prompt):
            raise DatasetError(f"{place} has an empty prompt; fill it in or remove the row")
        if layout.renamed:
            columns = columns | {name: _cell(columns, column) for name, column in layout.renamed.items()}
        return Row(prompt, reference, columns, place, self._system(layout, columns, prompt, place))

    def layout(self, columns: Mapping[str, Any], place: str) -> Layout:
        paths = [path for path in (_VERL, *self.chosen.values()) if path and "." in path]
        key = (tuple(columns), *(_locate(columns, path) for path in paths if path.partition(".")[0] in columns))
        if (layout := self.layouts.get(key)) is None:
            layout = self.layouts[key] = self._find_layout(columns, place)
        return layout

    def unshown(self, row: Row) -> tuple[str, ...]:
        """Returns the names of the row's columns that look meant for the model, and were not put in its prompt."""
        layout = self.layout(row.columns, row.place)
        return layout.unshown if isinstance(row.prompt, str) else layout.unshown + layout.appended

    def recorded(self, row: Row) -> dict[str, Any]:
        """Returns the row's small columns that are not already in the ledger as its prompt or reference."""
        layout = self.layout(row.columns, row.place)
        main = (layout.prompt, layout.reference, layout.system)
        others = {name: value for name, value in row.columns.items() if name not in main and value is not None}
        return {name: value for name, value in others.items() if _is_small(value)}

    def _system(self, layout: Layout, columns: Mapping[str, Any], prompt: str | Messages, place: str) -> str | None:
        own = layout.system and _cell(columns, layout.system)
        if not is_filled(own):
            own = None
        elif not isinstance(own, str):
            raise DatasetError(
                f"{place} has {own!r:.60} in {layout.system!r}, which is the system message; give text, or "
                "set columns={'system': None}"
            )
        if isinstance(prompt, str) or prompt[0]["role"] not in SYSTEM_ROLES:
            return own or self.system
        if own and own.strip() != prompt[0]["content"].strip():
            fix = "remove one, or set columns={'system': None}"
            raise DatasetError(f"{place} has one system message in {layout.system!r} and another in its prompt; {fix}")
        return None

    def _find_layout(self, columns: Mapping[str, Any], place: str) -> Layout:
        found = {name: _locate(columns, wanted) for name, wanted in self.chosen.items() if wanted}
        for name in (name for name, column in found.items() if column is None):
            if name == "prompt" and not self.lenient:
                raise missing_column(name, str(self.chosen[name]), list(columns), place)
        chosen = {name: column for name, column in found.items() if column}
        declined = {name for name, wanted in self.chosen.items() if wanted is None}
        free = [
            name for name in columns if name not in chosen.values() and declined.isdisjoint([name, plain_name(name)])
        ]

        def pick(role: str, usual: Sequence[str]) -> str | None:
            decided = role in declined or (role in self.chosen and not self.lenient)
            return chosen.get(role) or (None if decided else find_column(free, usual))

        if (prompt := pick("prompt", PROMPT_NAMES)) is None:
            names = ", ".join(map(repr, columns)) or "none"
            fix = "name that column 'prompt', or say which it is, as in columns={'prompt': 'q'}"
            raise DatasetError(f"{place} has no prompt (columns found: {names}); {fix}")
        reference = pick("reference", REFERENCE_NAMES)
        if "reference" not in (*columns, *self.chosen) and _locate(columns, _VERL):
            reference = _VERL
        system = pick("system", _SYSTEM_NAMES)
        extras = ["input"] * (plain_name(prompt) == "instruction") + ["starter_code"]  # Alpaca; APPS, LiveCodeBench
        extras += ["test_list"]  # MBPP
        appended = tuple(filter(None, (find_column(free, [name]) for name in extras)))
        used = (prompt, reference, system, *appended)
        return Layout(
            names=tuple(columns),
            prompt=prompt,
            reference=reference,
            system=system,
            appended=appended,
            renamed={name: column for name, column in chosen.items() if name not in ("prompt", "reference", "system")},
            unshown=tuple(name for name in free if name not in used and plain_name(name) in _FOR_THE_MODEL),
        )


def columns_of(record: object, place: str) -> dict[str, Any]:
    """Returns a record as a dict by column name. Text or a list of messages is a row with only a prompt."""
    if type(record) is dict:
        return record
    if isinstance(record, str | list):
        return {"prompt": record}
    if not isinstance(record, Mapping):
        raise DatasetError(f"{place} is a {type(record).__name__}; a row is a string or has a 'prompt' key")
    return dict(record)


def missing_column(name: str, wanted: str, columns: Sequence[str], place: str) -> DatasetError:
    close = difflib.get_close_matches(wanted, columns, n=1)
    fix = f"did you mean {close[0]!r}?" if close else f"its columns are {', '.join(map(repr, columns))}"
    return DatasetError(f"{place} has no column {wanted!r}, which columns.{name} names; {fix}")


def _locate(columns: Mapping[str, Any], wanted: str) -> str | None:
    """Returns the column, or the dotted path into one, that `wanted` names. Returns None if there is none."""
    if column := find_column(columns, [wanted, plain_name(wanted)]):
        return column
    outer, _, inner = wanted.partition(".")
    return (
        wanted
        if inner and isinstance(columns.get(outer), Mapping) and _locate(columns[outer], inner) == inner
        else None
    )


def _cell(columns: Mapping[str, Any], path: str) -> Any:
    if path in columns:
        return columns[path]
    outer, _, inner = path.partition(".")
    return _cell(columns[outer], inner) if isinstance(columns.get(outer), Mapping) else None


def _addition(name: str, columns: Mapping[str, Any], prompt: str) -> str:
    """Returns the text that the column `name` adds to a prompt."""
    if not is_filled(value := columns[name]):
        return ""
    if plain_name(name) == "starter_code":
        return f"\n\nStart from this code:\n```python\n{str(value).strip()}\n```"
    if plain_name(name) != "test_list":
        return f"\n\n{value}"
    # MBPP's text never names the function. One test is enough to give its name, and the rest stay hidden.
    first = str(next(iter(list_in(value) or ()), ""))
    is_named = any(re.search(rf"\b{called}\b", prompt) for called in re.findall(r"\b(\w+)\(", first))
    return f"\n\nYour code should pass tests such as:\n{first}" if first and ("code" in columns or not is_named) else ""


def _without_final_answer(messages: Messages, reference: Any, layout: Layout, place: str) -> tuple[Messages, Any]:
    """Returns the prompt and the reference of a row whose messages end with the assistant's turn.

    That turn stays, as a prefill, only in a prompt column that is not named like a conversation, beside a reference
    that is not the same text.
    """
    is_prefill = is_filled(reference) and messages[-1]["content"].strip() != str(reference).strip()
    if is_prefill and plain_name(layout.prompt) not in _CONVERSATIONS and len(messages) > 1:
        return messages if messages[-1]["content"] else messages[:-1], reference
    prompt = messages
    while prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    if not prompt:
        raise DatasetError(f"{place} has nothing before the assistant's turn; begin it with a user's message")
    # Beside a reference column, an empty cell is a gap in the data, and the last turn may be only a prefill.
    is_gap = layout.reference is not None and plain_name(layout.prompt) not in _CONVERSATIONS
    return prompt, reference if is_filled(reference) or is_gap else messages[-1]["content"]


def _is_small(value: Any) -> bool:
    if isinstance(value, list | dict):
        return len(value) <= _SMALL // 4 and len(repr(value)) <= _SMALL
    return isinstance(value, bool | int | float) or (isinstance(value, str) and len(value) <= _SMALL)
