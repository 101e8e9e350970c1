"""Follows a ledger and tells of alarms: the body of a run's monitor process, and of `nibble monitor`."""

import contextlib
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from nibble.core.ledger import disk
from nibble.core.ledger.layout import LEDGER
from nibble.core.ledger.reader import Reader
from nibble.core.processes import name_this_process
from nibble.detect.alarm_reader import AlarmReader
from nibble.detect.alarms import Alarm
from nibble.detect.announcements import Announcer
from nibble.detect.state_file import FOLDER, MonitorState, StateFile
from nibble.detect.webhook import Webhook

_POLL_SECONDS = (0.05, 0.5)  # between looks, just after a commit and later: each takes processor time from the run
_EAGER_SECONDS = 2.0  # after a commit
BEAT_SECONDS = 1.0
LAST_POSTS_SECONDS = 5.0  # how long a run's end waits for its webhook


def follow(
    replay: AlarmReader,
    writing: Callable[[], bool],
    tell: Callable[[list[Alarm]], None],
    beat: Callable[[], None] = lambda: None,
) -> None:
    """Gives `tell` all the alarms and warnings whenever they may have changed, until the run has ended."""
    told, heard = 0.0, time.monotonic()
    while True:
        live = writing()  # asked first, so that the last look sees all that a writer left
        if replay.reader.advance():
            heard = time.monotonic()
        if replay.catch_up(beat) or not live or time.monotonic() - told > BEAT_SECONDS:
            told = time.monotonic()
            tell(replay.alarms(time.time() if live else None) + replay.warnings())
        if replay.sealed or not live:
            return
        beat()
        time.sleep(_POLL_SECONDS[time.monotonic() - heard > _EAGER_SECONDS])


def watch_own_run(
    out: Path, webhook: str | None, say: Callable[[str], None], beat: Callable[[], None] = lambda: None
) -> None:
    board, replay = StateFile(out), AlarmReader(Reader(out / LEDGER))
    posted = board.read()
    to_say, to_send = Announcer(posted.alarms + posted.warnings), Announcer()
    hook = Webhook(webhook, out.name, out / FOLDER / "sent", say) if webhook else None

    def tell(found: list[Alarm]) -> None:
        warnings = replay.warnings()
        alarms = tuple(alarm for alarm in found if alarm not in warnings)
        board.post(MonitorState(replay.entries, replay.clean_step(), alarms, tuple(warnings)))
        for announcement in to_say.new(found):
            say(str(announcement))
        if hook:
            for announcement in to_send.new(found):
                hook.post(announcement)

    follow(replay, lambda: disk.is_held(disk.rank_lock(out, 0)), tell, beat)
    if hook:
        hook.close(LAST_POSTS_SECONDS)


def main(connection: Connection) -> None:
    """Sends its parent lines to show, and None as a sign of life. It outlives the parent to catch up."""
    name_this_process("nibble-monitor")
    out, webhook = connection.recv()
    mutex, last_beat = threading.Lock(), 0.0

    def send(message: str | None) -> None:
        with mutex, contextlib.suppress(OSError):
            connection.send(message)

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > BEAT_SECONDS:
            last_beat = time.monotonic()
            send(None)

    beat()
    watch_own_run(out, webhook, send, beat)
