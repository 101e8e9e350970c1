"""Describes in words how two fingerprints' JSON manifests differ. They may be untrusted, and of any shape."""

import ast
import difflib
import json
import re
import warnings
from collections.abc import Iterator

from nibble.core.fingerprint.manifest import FORMAT, TAG, Json

MAX_SENTENCES = 200
MAX_SHOWN = 100  # characters of one value or line
MAX_COMPARED_LINES = 2000  # difflib is quadratic

_ABSENT = object()
_SECTIONS = {"reads": "value", "defaults": "default", "attributes": "attribute", "members": "member"}


def differences(old_manifest: bytes, new_manifest: bytes) -> list[str]:
    """Returns a sentence for each setting, line of code, value or package that differs between two manifests."""
    if old_manifest == new_manifest:
        return []
    sentences: list[str] = []
    try:
        for sentence in _compare(_parse(old_manifest), _parse(new_manifest)):
            if len(sentences) == MAX_SENTENCES:
                sentences.append("more differences are not shown")
                break
            if sentence not in sentences:
                sentences.append(sentence)
    except RecursionError:
        sentences.append("the manifests are nested too deeply to compare")
    found = sentences or ["the manifests differ in a part that this version of nibble does not describe"]
    return ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in sentence) for sentence in found]


def _parse(manifest: bytes) -> Json:
    try:
        return json.loads(manifest)
    except ValueError:
        return None


def _compare(old: Json, new: Json) -> Iterator[str]:
    if not isinstance(old, dict) or not isinstance(new, dict):
        yield f"the {'new' if isinstance(old, dict) else 'old'} manifest is not readable"
        return
    if old.get("fingerprint") != new.get("fingerprint"):
        yield _change("the kind of manifest", old.get("fingerprint"), new.get("fingerprint"))
        return
    if old.get("format") != FORMAT or new.get("format") != FORMAT:
        yield "a manifest has a format that this version does not know; upgrade nibble"
    yield from _values("setting {}", "", old.get("settings", {}), new.get("settings", {}))
    yield from _values("{}", "", _mapping(old.get("roots")), _mapping(new.get("roots")))
    for name, before, after in _pairs(old.get("code"), new.get("code")):
        yield from _definition(name, before, after)
    for name, before, after in _pairs(old.get("packages"), new.get("packages")):
        subject = "Python" if name == "python" else f"package {_cut(name)}"
        yield _change(subject, before, after, quote=False)
    before, after = ([_cut(str(gap), 300) for gap in _list(side.get("uncaptured"))] for side in (old, new))
    yield from (f"newly uncaptured: {gap}" for gap in sorted(set(after) - set(before)))
    yield from (f"no longer uncaptured: {gap}" for gap in sorted(set(before) - set(after)))


def _definition(name: str, old: Json, new: Json) -> Iterator[str]:
    name = _cut(name)
    if old is _ABSENT or new is _ABSENT:
        yield f"code {name} is {'now' if old is _ABSENT else 'no longer'} used"
        return
    if not isinstance(old, dict) or not isinstance(new, dict):
        yield f"code {name} changed"
        return
    before, after = old.get("source"), new.get("source")
    if isinstance(before, str) and isinstance(after, str):
        yield from _lines(name, before, after)
    elif "bytecode" in old and "bytecode" in new:
        if old["bytecode"] != new["bytecode"]:
            yield f"the bytecode of {name} changed, and there is no source to compare"
    elif before != after:
        yield f"{name} cannot be compared: only the {'old' if before else 'new'} manifest has its source"
    for section, first, second in _pairs(old, new):
        if section in _SECTIONS:
            for key, was, now in _pairs(first, second):
                # A name that comes or goes with an edit to the source has been reported with that line.
                if before == after or (was is not _ABSENT and now is not _ABSENT) or section != "reads":
                    subject = f"{_SECTIONS[section]} {{}} in {name.replace('{}', '{ }')}"
                    yield from _values(subject, key.removeprefix("import "), was, now)
        elif section not in ("source", "bytecode"):
            yield _change(f"the {_cut(section)} of {name}", first, second)


def _lines(name: str, old: str, new: str) -> Iterator[str]:
    if old == new:
        return
    before, after = old.split("\n"), new.split("\n")
    if max(len(before), len(after)) > MAX_COMPARED_LINES:
        yield f"the source of {name} changed, and is too long to compare line by line"
        return
    note = " (comments or layout only)" if _same_syntax(old, new) else ""
    for action, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if action == "equal":
            continue
        shared = min(end - start, new_end - new_start)
        for offset in range(shared):
            was, now = before[start + offset], after[new_start + offset]
            if was.strip() != now.strip():
                was, now = was.strip(), now.strip()
            was, now = _around_difference(was, now)
            yield f"line {new_start + offset + 1} of {name} changed from `{was}` to `{now}`{note}"
        for row in range(start + shared, end):
            yield f"line {row + 1} of {name} was removed: `{_cut(before[row].strip())}`{note}"
        for row in range(new_start + shared, new_end):
            yield f"line {row + 1} of {name} was added: `{_cut(after[row].strip())}`{note}"


def _same_syntax(old: str, new: str) -> bool:
    if max(len(old), len(new)) > 100_000:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.dump(ast.parse(old)) == ast.dump(ast.parse(new))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _values(subject: str, path: str, old: Json, new: Json) -> Iterator[str]:
    """Yields a sentence for each innermost part that differs between the JSON values `old` and `new`.

    `subject` is a template such as "setting {}". Its `{}` is filled with the part's dotted path, starting at `path`.
    """
    if _same(old, new):
        return
    tags = [value.get(TAG) if isinstance(value, dict) else _ABSENT for value in (old, new)]
    if tags == [None, None]:
        orders = [list(map(str, _list(side.get("$order")) or sorted(side))) for side in (old, new)]
        if orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]):
            yield f"the keys of {subject.replace('{}', _cut(path), 1)} are in a different order"
        for key, before, after in _pairs(old, new):
            if key != "$order":
                yield from _values(subject, f"{path}.{key}" if path else key, before, after)
    elif tags == ["object", "object"] and _same(old.get("type"), new.get("type")):
        for _, before, after in _pairs(old, new):
            yield from _values(subject, path, before, after)
    elif tags == ["tuple", "tuple"]:
        yield from _values(subject, path, old.get("items"), new.get("items"))
    elif tags == ["set", "set"]:
        had, has = ({json.dumps(item): item for item in _list(side.get("items"))} for side in (old, new))
        named = subject.replace("{}", _cut(path), 1)
        yield from (f"{named} gained {_cut(_format_value(has[key]))}" for key in has if key not in had)
        yield from (f"{named} lost {_cut(_format_value(had[key]))}" for key in had if key not in has)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from _values(subject, f"{path}[{index}]", before, after)
    else:
        yield _change(subject.replace("{}", _cut(path), 1).strip(), old, new)


def _change(subject: str, old: Json, new: Json, quote: bool = True) -> str:
    was, now = (value if isinstance(value, str) and not quote else _format_value(value) for value in (old, new))
    if old is _ABSENT:
        return f"{subject} was added: {_cut(now)}"
    if new is _ABSENT:
        return f"{subject} was removed; it was {_cut(was)}"
    was, now = _around_difference(was, now)
    return f"{subject} changed from {was} to {now}"


def _around_difference(old: str, new: str) -> tuple[str, str]:
    """Returns two texts, shortened if necessary to the part around their first difference."""
    if max(len(old), len(new)) <= MAX_SHOWN:
        return old, new
    first = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    start = max(0, first - MAX_SHOWN // 3)
    lead = "..." if start else ""
    return _cut(lead + old[start:]), _cut(lead + new[start:])


def _format_value(value: Json) -> str:
    if value is _ABSENT:
        return ""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    tag = value.get(TAG)
    if tag in ("code", "import"):
        return str(value.get("name"))
    if tag == "digest":
        return f"<{value.get('type')} with digest {str(value.get('sha256'))[:12]}>"
    if tag == "opaque":
        return f"<uncaptured {value.get('type')}>"
    if tag in ("tuple", "set", "dict"):
        inner = _format_value(_list(value.get("items")))[1:-1]
        return f"({inner})" if tag == "tuple" else f"{{{inner}}}"
    if tag == "object":
        parts = [_format_value(value[part]) for part in ("args", "value", "state") if part in value]
        return f"{_format_value(value.get('type'))}({', '.join(parts)})"
    if tag == "int" and re.fullmatch(r"-?0x[0-9a-f]{1,80}", str(value.get("value"))):
        return str(int(value["value"], 16))
    if tag in ("int", "float", "name", "path"):
        return str(value.get("value"))
    return f"{{{', '.join(f'{key}: {_format_value(item)}' for key, item in value.items() if key != '$order')}}}"


def _cut(text: str, limit: int = MAX_SHOWN) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _same(old: Json, new: Json) -> bool:
    """Returns whether two JSON values are equal and neither is `_ABSENT`. Unlike `==`, it tells True from 1."""
    return old is not _ABSENT and new is not _ABSENT and json.dumps(old) == json.dumps(new)


def _pairs(old: Json, new: Json) -> Iterator[tuple[str, Json, Json]]:
    """Yields (key, old value, new value) wherever two dicts differ, with `_ABSENT` for a value that one lacks."""
    before, after = _mapping(old), _mapping(new)
    for key in sorted(before.keys() | after.keys()):
        if not _same(was := before.get(key, _ABSENT), now := after.get(key, _ABSENT)):
            yield key, was, now


def _mapping(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def _list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []
