"""Packs a published run into one zip or tar file, and safely unpacks an untrusted one."""

import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from nibble.core.ledger.layout import LEDGER, MIB, DamageError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")

# A ledger is mostly zstd already, and its manifests shrink a few times at most.
MAX_RATIO = 20
FREE_BYTES = 128 * MIB  # allowed whatever the ratio, since a fingerprint may be large and compress well
_MEMBER_BYTES = 512  # charged for each member, so that a flood of empty files also hits the limit

_Member = tuple[str, Callable[[], IO[bytes] | None] | None]  # a name, and an opener unless it is a folder


def is_archive_name(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def pack(files: Iterable[tuple[str, bytes]], target: Path, name: str) -> None:
    """Writes each (path, content) pair in `files` to the new archive `target`.

    The suffix of the file name `name` chooses the format: zip, plain tar, or otherwise gzipped tar.
    """
    if name.lower().endswith(".zip"):
        with zipfile.ZipFile(target, "x") as zipped:
            for member, data in files:
                header = zipfile.ZipInfo(member)
                header.external_attr = (stat.S_IFREG | 0o644) << 16
                zipped.writestr(header, data)
        return
    plain = name.lower().endswith(".tar")
    with tarfile.open(target, "x") if plain else tarfile.open(target, "x:gz", compresslevel=1) as tar:
        for member, data in files:
            info = tarfile.TarInfo(member)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def unpack(archive: Path, folder: Path) -> Path:
    """Unpacks an archive into the empty `folder`, and returns the path of the ledger folder that it held.

    Raises DamageError if the archive is unreadable, unsafe to unpack, or does not hold exactly one ledger.
    """
    budget = _Budget(archive)
    try:
        with archive.open("rb") as file:
            magic = file.read(2)
            file.seek(0)
            members = _zip_members(file) if magic == b"PK" else _tar_members(file, magic == b"\x1f\x8b")
            for name, opener in members:
                _extract(name, opener, folder, budget)
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise DamageError(archive.name, f"is not a readable zip or tar archive: {error!s:.200}") from None
    # An archive that someone made of a run's folder has one more level.
    found = [path for path in (folder / LEDGER, *folder.glob(f"*/{LEDGER}")) if path.is_dir()]
    if len(found) != 1:
        raise DamageError(archive.name, f"holds {len(found)} folders named {LEDGER}, not one")
    return found[0]


class _Budget:
    def __init__(self, archive: Path) -> None:
        self._name = archive.name
        self.left = FREE_BYTES + MAX_RATIO * archive.stat().st_size

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise DamageError(self._name, f"inflates past the limit of {MAX_RATIO} times its size")


def _extract(name: str, opener: Callable[[], IO[bytes] | None] | None, folder: Path, budget: _Budget) -> None:
    budget.spend(_MEMBER_BYTES)
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\\" in name or len(parts) > 8:
        raise DamageError(name, "has a path that leaves the archive's folder")
    if opener is None:
        return
    target = folder.joinpath(*parts)
    if target.exists():
        raise DamageError(name, "is in the archive twice")
    target.parent.mkdir(parents=True, exist_ok=True)
    source = opener()
    assert source is not None
    with source, target.open("xb") as file:
        while chunk := source.read(MIB):
            budget.spend(len(chunk))
            file.write(chunk)


def _zip_members(file: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as zipped:
        for info in zipped.infolist():
            if stat.S_IFMT(info.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                raise DamageError(info.filename, "is a symbolic link or a device, which a ledger may not hold")
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate unchecked
                raise ValueError("it is compressed with another method than deflate")
            yield info.filename, None if info.filename.endswith("/") else partial(zipped.open, info)


class _Header(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> object:
        """Processes a tar member as tarfile does, but first raises ValueError for a huge or sparse header.

        tarfile would otherwise read such a header whole into memory.
        """
        is_extension = not (self.isreg() or self.isdir()) and self.size > 16_384
        if is_extension or self.type == tarfile.GNUTYPE_SPARSE:
            raise ValueError("it has an oversized header")
        return super()._proc_member(tar)  # type: ignore[misc]  # the hook that tarfile offers subclasses


def _tar_members(file: IO[bytes], gzipped: bool) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r:gz" if gzipped else "r:", tarinfo=_Header) as tar:
        for info in tar:
            if not (info.isreg() or info.isdir()):
                raise DamageError(info.name, "is a symbolic link or a device, which a ledger may not hold")
            yield info.name, partial(tar.extractfile, info) if info.isreg() else None
        tar.fileobj.read(MIB)  # past tar's padding, to where gzip checks its sum
