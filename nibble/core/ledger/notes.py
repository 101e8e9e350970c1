"""Parses and signs Ed25519 keys, notes and checkpoints, as in c2sp.org/signed-note and c2sp.org/tlog-checkpoint.

A note is a text with its signature, and a ledger's notes have exactly one. A checkpoint here is a ledger's number of
entries and its Merkle root, not saved weights. Parsing anything malformed raises ValueError.
"""

import base64
import re
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_ED25519 = b"\x01"
_PRIVATE = "PRIVATE+KEY+"
_NAME = r"[!-*,-~]{1,100}"  # printable ASCII with no space and no plus
_NOTE = re.compile(rf"((?:[ -~]+\n)+)\n— ({_NAME}) ([A-Za-z0-9+/=]+)\n")
_CHECKPOINT = re.compile(r"([!-~]+)\n(0|[1-9][0-9]{0,18})\n([A-Za-z0-9+/=]{44})\n")


@dataclass(frozen=True)
class PublicKey:
    name: str
    raw: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        name, key_id, raw = _split_key(text)
        key = cls(name, raw)
        if key.id != key_id:
            raise ValueError("its key id does not match its name and key")
        return key

    @property
    def id(self) -> bytes:
        return sha256(self.name.encode() + b"\n" + _ED25519 + self.raw).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{_b64(_ED25519 + self.raw)}"


@dataclass(frozen=True)
class SigningKey:
    name: str
    seed: bytes = field(repr=False)

    @classmethod
    def generate(cls, name: str) -> Self:
        if not re.fullmatch(_NAME, name):
            raise ValueError("a key's name is 1 to 100 ASCII characters, with no space and no '+'")
        return cls(name, Ed25519PrivateKey.generate().private_bytes_raw())

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.startswith(_PRIVATE):
            raise ValueError(f"it does not start with {_PRIVATE}")
        name, key_id, seed = _split_key(text.removeprefix(_PRIVATE))
        key = cls(name, seed)
        if key.public.id != key_id:
            raise ValueError("its key id does not match its name and key")
        return key

    @cached_property
    def _private(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.seed)

    @cached_property
    def public(self) -> PublicKey:
        return PublicKey(self.name, self._private.public_key().public_bytes_raw())

    def export(self) -> str:
        return f"{_PRIVATE}{self.name}+{self.public.id.hex()}+{_b64(_ED25519 + self.seed)}"

    def sign(self, text: str) -> bytes:
        """Signs `text`, which must end in a newline, and returns the signed note: the text and its signature."""
        signature = self.public.id + self._private.sign(text.encode())
        return f"{text}\n— {self.name} {_b64(signature)}\n".encode()


@dataclass(frozen=True)
class Note:
    text: str
    name: str
    signature: bytes  # the key id, then the signature proper

    @classmethod
    def parse(cls, data: bytes) -> Self:
        match = _NOTE.fullmatch(data.decode(errors="replace"))
        if not match:
            raise ValueError("it is not lines of text, a blank line and one signature")
        return cls(match[1], match[2], _unb64(match[3]))

    def names(self, key: PublicKey) -> bool:
        return self.name == key.name and self.signature[:4] == key.id

    def signed_by(self, key: PublicKey) -> bool:
        try:
            Ed25519PublicKey.from_public_bytes(key.raw).verify(self.signature[4:], self.text.encode())
        except InvalidSignature:
            return False
        return self.names(key)


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _CHECKPOINT.fullmatch(text)
        if not match:
            raise ValueError("its text is not an origin, a size and a root")
        return cls(match[1], int(match[2]), _unb64(match[3]))

    def __str__(self) -> str:
        return f"{self.origin}\n{self.size}\n{_b64(self.root)}\n"


def _split_key(text: str) -> tuple[str, bytes, bytes]:
    match = re.fullmatch(rf"({_NAME})\+([0-9a-f]{{8}})\+([A-Za-z0-9+/]{{44}})", text)
    if not match:
        raise ValueError("it does not have the form NAME+ID+KEY")
    data = _unb64(match[3])
    if data[:1] != _ED25519:
        raise ValueError("it is not an Ed25519 key")
    return match[1], bytes.fromhex(match[2]), data[1:]


def _b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _unb64(text: str) -> bytes:
    data = base64.b64decode(text, validate=True)
    if _b64(data) != text:  # base64 has spare bits, and a change to them must not pass
        raise ValueError("its base64 is not canonical")
    return data
