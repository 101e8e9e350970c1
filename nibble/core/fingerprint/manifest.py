"""Defines the outer structure of a manifest, the JSON that a fingerprint hashes, and how it writes plain values.

docs/fingerprints.md is the specification. A change to what is written here changes users' digests.
"""

import datetime
import decimal
import fractions
import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nibble.core.secrets import names_a_secret, redact
from nibble.core.values import canonical

Json: TypeAlias = Any

FORMAT = 1
TAG = "$"  # the key that tells a tagged value from a plain mapping
HOOK = "__nibble_fingerprint__"  # the method with which an object says what identifies it
MAX_DEPTH = 20  # levels of one value; its JSON nests at most three times as deep
MAX_ITEMS = 300_000  # members of one value, which take about a second to read
MAX_INLINE = 16_384  # characters of JSON; a longer value is stored as its digest
MAX_SCANNED = 1_000_000  # characters; a longer string is hashed as it is, with no search for secrets

SAID_BY_STR = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    fractions.Fraction,
    uuid.UUID,
    complex,
    range,
)


@dataclass(frozen=True)
class Fingerprint:
    """Identifies a run's settings or code by the SHA-256 of `manifest`, which describes them in canonical JSON.

    `partial` is True if something could not be recorded, so that a change to it would not change the digest.
    """

    manifest: bytes = field(repr=False)
    partial: bool

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.manifest).hexdigest()

    def read(self) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(self.manifest)
        return content

    def __repr__(self) -> str:
        return f"<Fingerprint {self.digest[:12]}{', partial' if self.partial else ''}>"


class TooLargeError(Exception):
    """A value has too many members to fingerprint in reasonable time."""


def finish(kind: str, uncaptured: Iterable[str], **sections: Json) -> Fingerprint:
    gaps = sorted({printable(gap) for gap in uncaptured})
    content = {"fingerprint": kind, "format": FORMAT, "uncaptured": gaps, **sections}
    return Fingerprint(canonical(content), partial=bool(gaps))


def tagged(kind: str, /, **fields: Json) -> dict[str, Json]:
    return {TAG: kind, **fields}


def printable(text: str) -> str:
    """Returns `text` with secrets redacted and with lone surrogates, which JSON cannot hold, escaped."""
    return redact(text).encode(errors="backslashreplace").decode()


def type_name(value: object) -> str:
    return local_name(type.__getattribute__(type(value), "__qualname__"))


def local_name(qualified: str) -> str:
    """Returns a qualified name without its enclosing functions, so that `make.<locals>.grade` gives `grade`."""
    return printable(qualified.rpartition("<locals>.")[2])


def scalar(value: bool | int | float | str | bytes | None) -> Json:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        # Hex, because Python refuses to print very long integers in decimal.
        return value if abs(value) < 2**53 else tagged("int", value=hex(value))
    if isinstance(value, float):
        # Canonical JSON would print a larger float as an integer that no parser may accept.
        return value if abs(value) < 2**53 else tagged("float", value=repr(value))
    if len(value) > MAX_SCANNED:
        data = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
        return tagged("digest", type=type_name(value), sha256=hashlib.sha256(data).hexdigest())
    if isinstance(value, bytes):
        return tagged("bytes", value=redact(value.decode("latin-1")))
    text = redact(value)
    if text.isascii() or text.encode(errors="replace").decode() == text:
        return text
    return tagged("str", value=text.encode("unicode_escape").decode())


def base_scalar(value: Any) -> bool | int | float | str | bytes | None:
    """Returns an instance of a subclass of int, float, str or bytes as that base type, ignoring any overrides."""
    base: Any = next(kind for kind in (int, float, str, bytes) if isinstance(value, kind))
    plain: int | float | str | bytes = base.__getnewargs__(value)[0]
    return plain


def is_plain_key(key: object) -> bool:
    """Returns whether `key` can be used unchanged as a key of a JSON object in a manifest."""
    return type(key) is str and not key.startswith(TAG) and scalar(key) == key


def hides(name: object, value: object) -> bool:
    """Returns whether `value` must be redacted because `name` shows that it is a credential."""
    if type(name) is bytes:
        name = name.decode("latin-1")
    if type(name) is not str or value is None or type(value) is bool:
        return False
    return not (type(value) is str and not value) and names_a_secret(name, value)


def follows_its_name(items: list[Any], index: int) -> bool:
    """Returns whether `items[index]` is a credential that the item before it labels, as in `["--api-key", key]`."""
    if index == 0 or not isinstance(name := items[index - 1], str | bytes):
        return False
    labelled = name[:2] == "--" or (len(items) == 2 and name[:1] != name[:1].lower()) or name[:2] == "x-"
    return labelled and isinstance(items[index], str | bytes) and hides(name, items[index])


def ordered(items: Iterable[Json]) -> list[Json]:
    return sorted(items, key=_compact)


def shortened(value: Json, kind: str, limit: int = MAX_INLINE) -> Json:
    """Returns `value`, or if its JSON is over `limit` characters, a stand-in with its SHA-256 and the type `kind`."""
    text = _compact(value)
    if len(text) <= limit:
        return value
    return tagged("digest", type=kind, sha256=hashlib.sha256(text.encode()).hexdigest())


def _compact(value: Json) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def attributes(instance: object) -> dict[str, object]:
    """Returns the attributes in an instance's `__dict__` and slots, without running its properties."""
    state: Any = object.__getstate__(instance)
    parts: tuple[Mapping[str, object] | None, ...] = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if part for name, value in part.items()}
