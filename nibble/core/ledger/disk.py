"""Holds the file operations that crash safety depends on, and the locks that show who is writing a run."""

import errno
import fcntl
import hashlib
import os
import secrets
import time
from pathlib import Path
from typing import Self

WORK = ".writer"  # a folder beside ledger/, for locks and files that are not yet committed
UNCOMMITTED = "uncommitted"  # a folder beside ledger/, for the unsigned files that a crash left

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_held: set["Lock"] = set()


def write_new(path: Path, data: bytes, mode: int = 0o666) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_temporary(folder: Path, data: bytes, mode: int = 0o666) -> Path:
    path = folder / f"{secrets.token_hex(8)}.tmp"
    write_new(path, data, mode)
    return path


def move_new(source: Path, target: Path) -> None:
    """Renames a file, but raises FileExistsError if the target exists."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from None
        source.rename(target)
    else:
        source.unlink()


def create_once(path: Path, data: bytes, mode: int = 0o666) -> bool:
    """Creates a file atomically and returns True. Returns False if the file already exists."""
    temporary = write_temporary(path.parent, data, mode)
    try:
        move_new(temporary, path)
    except FileExistsError:
        temporary.unlink()
        return False
    sync_folder(path.parent)
    return True


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have nothing to sync in a folder
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Creates a folder and its missing parents, and syncs each to disk."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def rank_lock(out: Path, rank: int) -> Path:
    return out / WORK / f"rank-{rank}.lock"


class Lock:
    """An exclusive file lock, held until it is released or its process dies."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        _held.add(self)

    @classmethod
    def acquire(cls, path: Path) -> Self | None:
        """Locks the file `path`, creating it if needed. Returns None if another writer still holds it after 0.5 s."""
        lock = cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            for _ in range(50):  # `is_held` takes the lock for an instant
                if _try_lock(lock._descriptor, fcntl.LOCK_EX):
                    return lock
                time.sleep(0.01)
        except BaseException:
            lock.release()
            raise
        lock.release()
        return None

    def release(self) -> None:
        if self in _held:
            _held.discard(self)
            os.close(self._descriptor)


def is_held(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return not _try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _forget_locks() -> None:
    """Closes inherited locks in a forked child, which would otherwise keep a dead writer's run locked."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_forget_locks)
