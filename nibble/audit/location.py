"""Finds the ledger for a path, which may be a run's folder, its `ledger/` folder or a published archive."""

import os
import tempfile
from functools import cached_property
from pathlib import Path

from nibble.audit import archive
from nibble.core.errors import NibbleError
from nibble.core.ledger.layout import CHECKPOINT, LEDGER


class NoRunError(NibbleError, FileNotFoundError):
    """Raised for a path that holds nothing that could be a ledger."""


class Location:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_folder: Path | None = None  # where checkpoints and a writer's locks are, if anywhere
        if path.is_file():
            if not archive.is_archive_name(path):
                raise NoRunError(
                    f"{path} is a file; give a run's folder, or an archive ({', '.join(archive.SUFFIXES)})"
                )
        elif not path.is_dir():
            if {"http:", "https:"} & set(path.parts):
                raise NoRunError("nibble fetches nothing; download the run, and give its folder or archive")
            raise NoRunError(f"{path} does not exist; give a run's folder or a published archive")
        elif os.path.lexists(path / CHECKPOINT) and (path / "entries").is_dir() and path.name == LEDGER:
            self.run_folder, self.ledger = path.parent, path.resolve()
        elif os.path.lexists(path / LEDGER):
            self.run_folder, self.ledger = path, path / LEDGER
        elif path.name == LEDGER or (path / "entries").is_dir() or (path / CHECKPOINT).is_file():
            self.ledger = path.resolve()
        else:
            inside = sorted(ledger.parent for ledger in path.glob(f"*/{LEDGER}"))
            fix = f"did you mean {inside[-1]}?" if inside else "give the folder that a run was written to"
            raise NoRunError(f"{path} holds no run, as it has no {LEDGER}/ folder; {fix}")

    @cached_property
    def ledger(self) -> Path:
        """The ledger's folder. An archive is unpacked on first use, into a folder that is deleted with this object."""
        self._unpacked = tempfile.TemporaryDirectory(prefix="nibble-")
        return archive.unpack(self.path, Path(self._unpacked.name))
