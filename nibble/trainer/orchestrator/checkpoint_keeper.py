"""Says when a checkpoint is due, and records each in the ledger on a thread of its own.

Hashing a checkpoint and deleting an old one can take minutes, in which rollouts must still be graded and started.
"""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from nibble.api.prepare import Job
from nibble.core.recorder import LedgerRecorder
from nibble.detect.state_file import MonitorState
from nibble.trainer import checkpoints


class Saving:
    def __init__(
        self,
        job: Job,
        recorder: LedgerRecorder,
        saved: int,
        posted: Callable[[], MonitorState | None],
        wake: Callable[[], None],
    ) -> None:
        """`saved` is the update of the newest checkpoint. Another thread calls `wake` when `busy` turns False."""
        self.saved = saved
        self._out, self._schedule, self._recorder = job.out, job.settings.schedule, recorder
        self._posted, self._wake = posted, wake
        self._thread = ThreadPoolExecutor(1, "nibble-checkpoints")
        self._work: Future[None] | None = None
        self._saved_at = time.monotonic()

    @property
    def busy(self) -> bool:
        """Whether a checkpoint is still being recorded. Raises whatever went wrong with that."""
        if self._work and self._work.done():
            work, self._work = self._work, None
            work.result()
        return self._work is not None

    def due(self, learned: int, update_seconds: float) -> bool:
        """Whether to save now: by the count of updates, or because one more update would pass the time limit."""
        waited = time.monotonic() - self._saved_at + update_seconds
        counted = learned % self._schedule.checkpoint_every == 0
        return self.saved < learned and (counted or waited >= 60 * self._schedule.checkpoint_minutes)

    def record(self, step: int, folder: Path, *, last: bool) -> None:
        """Takes a checkpoint that the learner has written. No other may be begun until `busy` is False."""

        def work() -> None:
            if step % self._schedule.checkpoint_every and not last:
                (folder / checkpoints.BY_TIME).touch()
            self._recorder.checkpoint(step, folder)
            checkpoints.clean_up(self._out, self._schedule.keep_checkpoints, self._posted(), live=True)

        self.saved, self._saved_at = step, time.monotonic()
        self._work = self._thread.submit(work)
        self._work.add_done_callback(lambda _: self._wake())

    def record_snapshot(self, version: int) -> None:
        """Puts a snapshot's digest in the ledger. Without it, a resume does not use the snapshot."""

        def work() -> None:
            digest = checkpoints.digest(checkpoints.snapshot(self._out, version))
            self._recorder.event("snapshot", step=version, message=digest)

        self._thread.submit(work)

    def discard(self, folder: Path) -> None:
        self._thread.submit(shutil.rmtree, folder, ignore_errors=True)

    def close(self) -> None:
        """Waits for the checkpoint in hand."""
        self._thread.shutdown()
