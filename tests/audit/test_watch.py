import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import nibble
from tests.audit import runs
from tests.runs.offline import offline

WATCH = [sys.executable, "-m", "nibble", "watch"]


def on_a_terminal(path, columns):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, columns, 0, 0))
    env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    process, seen = subprocess.Popen([*WATCH, path], stdin=theirs, stdout=theirs, stderr=theirs, env=env), b""
    os.close(theirs)
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(65536):
            seen += chunk
    assert process.wait() == 0, seen
    return seen.decode()


def test_a_pipe_gets_a_plain_line_an_update(tmp_path, capsys):
    runs.sums(tmp_path, steps=12, broken_from=9).watch()
    told = capsys.readouterr().out
    lines = [line for line in told.splitlines() if line.startswith("update")]
    assert re.fullmatch(r"update  1/12  reward 0\.\d+    4\.0s  \$0\.\d\d  entropy 2 .*", lines[0])
    assert "4.0s  40s left" in lines[1]
    assert (len(lines), "\x1b" in told, "polluted" in lines[7]) == (12, False, False)
    assert re.search(r"\d+ failed  polluted >99.9%", lines[-1])


def test_the_time_left_is_not_estimated_from_the_warm_up(tmp_path, capsys):
    with nibble.record(tmp_path, config={"schedule": {"updates": 12}}, monitor=False) as rec:
        for step, seconds in [(1, 600.0), (2, 4.0)]:
            rec.log(step=step, group=0, completion="4", reward=1.0)
            rec.end_step(step, seconds=seconds)
    nibble.open(tmp_path).watch()
    first, second = (line for line in capsys.readouterr().out.splitlines() if line.startswith("update"))
    assert "left" not in first
    assert "4.0s  40s left" in second


def test_a_narrow_terminal_gets_a_panel_that_fits_and_obeys_nothing_from_the_run(tmp_path):
    seen = on_a_terminal(runs.hostile(tmp_path / "run").path, 44)
    assert ("\x1b[2J" in seen, "\x1b]" in seen) == (False, False)
    lines = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", seen).splitlines()
    panel = [line for line in lines if line[:1] in "╭│╰" and line]
    assert {len(line) for line in panel} == {44}
    assert all(word in " ".join(panel) for word in ("reward", "polluted  >99.9%", "160 sandbox_error", "</script>"))
    assert any("[red]" in line for line in lines)


def test_ctrl_c_leaves_the_view_and_says_how_to_stop_the_run(tmp_path):
    with nibble.record(tmp_path, monitor=False) as rec:
        process = subprocess.Popen([*WATCH, tmp_path], stdout=subprocess.PIPE, text=True)
        rec.log(step=1, reward=0.5)
        rec.end_step(1)
        assert "reward 0.500" in process.stdout.readline() + process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert ("the run goes on. To stop it" in process.communicate()[0], process.returncode) == (True, 0)


def test_tensorboard_gets_each_number_while_the_run_lasts(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from tests.waiting import until

    def scalars(tag):
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        return [(each.step, each.value) for each in events.Scalars(tag)] if tag in events.Tags()["scalars"] else []

    with nibble.record(tmp_path, monitor=False) as rec:
        with pytest.raises(nibble.ConfigError, match="use tensorboard, wandb, trackio"):
            nibble.open(tmp_path).mirror("tensorbored")
        nibble.open(tmp_path).mirror("tensorboard")
        rec.log(step=1, reward=0.5)
        rec.end_step(1, loss=0.25, note="text")
        until(lambda: (tmp_path / "tensorboard").exists() and scalars("loss"))
        rec.end_eval(1, samples=4, accuracy=0.75)
    until(lambda: scalars("eval/accuracy"))
    assert (scalars("reward"), scalars("loss"), scalars("eval/accuracy")) == ([(1, 0.5)], [(1, 0.25)], [(1, 0.75)])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stored"), [("wandb", "**/*.wandb"), ("trackio", "**/nibble.db*")])
def test_the_real_trackers_store_the_metrics(name, stored, tmp_path, monkeypatch):
    python = Path(__file__).parents[2] / ".venv/with-trackers/bin/python"
    if not python.exists():
        pytest.skip("needs `make .venv/with-trackers/installed`")
    for variable, value in {"WANDB_MODE": "offline", "WANDB_DIR": tmp_path, "TRACKIO_DIR": tmp_path}.items():
        monkeypatch.setenv(variable, str(value))
    done = offline(python, "-m", "nibble", "mirror", runs.sums(tmp_path / "run", steps=3).path, name)
    assert done.returncode == 0, done.stderr[-3000:]
    data = b"".join(path.read_bytes() for path in tmp_path.glob(stored))
    assert (b"entropy" in data, b"eval/accuracy" in data, b"What is" in data) == (True, True, False)
