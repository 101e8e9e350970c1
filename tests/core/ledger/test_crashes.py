"""However writing ends, no flushed row is lost, and the run resumes and then verifies."""

import errno
import itertools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nibble
from nibble.core import keys
from tests.core.ledger.samples import logged

CALLS = ("open", "write", "fsync", "link", "rename", "replace", "unlink", "mkdir")


def assert_recovers(out, flushed):
    if (out / "ledger").exists():
        verdict = nibble.open(out).verify(deep=True)
        assert verdict.intact, verdict.problems
        before = logged(out)
        assert set(flushed) <= set(before)
    else:
        assert not flushed
        before = []
    with nibble.record(out, resume=True, allow_changes=True, monitor=False) as rec:
        rec.log(step=9, prompt="p", reward=1.0, n=-1)
    assert nibble.open(out).verify(deep=True).ok
    assert logged(out) == [*before, -1]
    assert len(set(before)) == len(before)


def life(out, flushed):
    """A start, a stop, a resume under new settings, and a second stop."""
    for session in range(2):
        with nibble.record(out, config={"session": session}, resume=True, allow_changes=True, monitor=False) as rec:
            number = len(flushed) + 1000
            rec.log(step=session, prompt="p", completion="c", reward=1.0, n=number)
            rec.flush()
            flushed.append(number)
            rec.close("stopped", "enough")


class Faults:
    """Fails the nth file system call and, as a crash would, perhaps every later one."""

    def __init__(self, patch, nth, *, lasting):
        self.count, self.hit = 0, False
        for name in CALLS:
            patch.setattr(os, name, self._failing(getattr(os, name), nth, lasting))

    def _failing(self, real, nth, lasting):
        def call(*args, **kwargs):
            self.count += 1
            if self.count == nth or (lasting and self.hit):
                self.hit = True
                raise OSError(errno.EIO, "Injected failure")
            return real(*args, **kwargs)

        return call


def fail_each_call(folder, act, *, lasting, prepare=lambda out: []):
    keys.signing_key()
    for nth in itertools.count(1):
        out = folder / str(nth)
        flushed, told = prepare(out), "Injected failure"  # a call may fail harmlessly, in cleaning up
        with pytest.MonkeyPatch.context() as patch:
            faults = Faults(patch, nth, lasting=lasting)
            try:
                act(out, flushed)
            except nibble.LedgerError as error:
                told = str(error)
        if not faults.hit:
            return nth
        assert "Injected failure" in told
        assert_recovers(out, flushed)


@pytest.mark.parametrize("lasting", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_file_system_call_fails_in_turn(tmp_path, lasting):
    assert fail_each_call(tmp_path, life, lasting=lasting) > 150


@pytest.mark.slow
def test_each_call_fails_while_clearing_up_after_a_resume_that_was_cut_off(tmp_path):
    crashed, flushed = tmp_path / "crashed", []
    life(crashed, flushed)
    signed = (crashed / "ledger" / "checkpoint").read_bytes()
    with nibble.record(crashed, config={"new": 1}, resume=True, allow_changes=True, monitor=False) as rec:
        rec.log(step=5, prompt="never signed", reward=1.0, n=5)
    (crashed / "ledger" / "checkpoint").write_bytes(signed)
    assert nibble.open(crashed).verify().status == "open"

    def resume(out, flushed):
        nibble.record(out, resume=True, allow_changes=True, monitor=False).close("stopped")

    def prepare(out):
        shutil.copytree(crashed, out)
        return flushed

    last = fail_each_call(tmp_path, resume, lasting=True, prepare=prepare)
    assert len(list((tmp_path / str(last) / "uncommitted").rglob("*.parquet"))) == 3


def test_a_commit_is_synced_before_the_checkpoint_that_covers_it(tmp_path, monkeypatch):
    """A killed process loses nothing that is unsynced, so only the order of calls shows safety from a power cut."""
    calls, real = [], {name: getattr(os, name) for name in ("fsync", "link", "replace")}

    def spy(name):
        def call(first, *rest):
            real[name](first, *rest)
            calls.append((name, os.fstat(first).st_ino) if name == "fsync" else (name, Path(rest[0])))

        return call

    with nibble.record(tmp_path, monitor=False) as rec, monkeypatch.context() as patch:
        for name in real:
            patch.setattr(os, name, spy(name))
        rec.log(step=0, prompt="p", reward=1.0)
        rec.flush()
        placed = [(at, path) for at, (name, path) in enumerate(calls) if name != "fsync"]
        commit = placed[-1][0]
        assert [path.parent.name for _, path in placed] == ["entries", "facts", "text", "ledger"]
        for at, path in placed:
            assert ("fsync", path.stat().st_ino) in calls[:at]
            assert ("fsync", path.parent.stat().st_ino) in calls[at : commit if at < commit else None]


@pytest.mark.parametrize("room", [0, 500, 1500, 3000, 6000, 9000, 14000])
def test_a_full_disk_is_told_at_the_next_call(tmp_path, monkeypatch, room):
    """The disk is simulated: a write is cut short where the room ends, and the next one fails."""
    rec, flushed, write = nibble.record(tmp_path, monitor=False), [], os.write

    def fill(descriptor, data):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = write(descriptor, data[:room])
        room -= written
        return written

    def loop():
        for number in range(100):
            rec.log(step=number, prompt="p", reward=1.0, n=number)
            rec.flush()
            flushed.append(number)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fill)
        for call in (loop, lambda: rec.log(step=0), lambda: rec.end_step(0), rec.close):
            with pytest.raises(nibble.LedgerError, match=r"No space left on device.*resume=True"):
                call()
    assert nibble.open(tmp_path).status == "open"
    assert_recovers(tmp_path, flushed)


def test_a_file_system_without_hard_links_works(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    life(tmp_path, [])
    assert logged(tmp_path) == [1000, 1001]


# It forks a writer for each line that it reads, so that a round costs no imports.
KILLER = """
import itertools, os, signal, sys, time, nibble, nibble.recording, pandas
from nibble.core.ledger import committer, compaction
compaction.MOST_COMMITS, committer.FEWEST_AT_END = 3, 2
for line in sys.stdin:
    first, delay = line.split()
    if not (child := os.fork()):
        with nibble.record(sys.argv[1], resume=True, monitor=False) as rec:
            for number in itertools.count(int(first)):
                rec.log(step=number, prompt="p", completion="c" * 2000, reward=1.0, n=number)
                rec.end_step(number)
                if number % 3 == 0:
                    rec.flush()
                    os.write(1, f"{int(first)}-{number} ".encode())
    time.sleep(float(delay))
    os.kill(child, signal.SIGKILL)
    os.write(1, f"{os.waitpid(child, 0)[1]}\\n".encode())
"""


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 11))])
def test_sigkill_at_random_moments(tmp_path, seed):
    """Each ledger gets few kills. A longer one resumes later, so its writer gets longer, and it grows ever faster."""
    keys.signing_key()
    rng, flushed, longest = random.Random(seed), set(), 0.2
    command = [sys.executable, "-c", KILLER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:
        for number in itertools.count():
            print(number * 10**6, rng.uniform(0, longest), file=killer.stdin, flush=True)
            *reports, status = killer.stdout.readline().split()
            assert status == "9"
            if reports:
                first, last = map(int, reports[-1].split("-"))
                flushed |= set(range(first, last + 1))
            longest *= 0.9 if reports else 1.2  # so that kills fall both before and after the first flush
            if (tmp_path / "ledger").exists():
                verdict = nibble.open(tmp_path).verify()
                assert (verdict.problems, verdict.sealed) == ([], False)
            if number >= 15 and flushed:
                break
    assert_recovers(tmp_path, flushed)
