"""Draws the README's four pictures from two real runs, of which one has a sandbox that breaks. It needs chromium.

python -m benchmarks.pictures
"""

import os
import pty
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

import nibble
from benchmarks import sums
from benchmarks import workload as w

_DOCS = Path(__file__).parent.parent / "docs"
_COLUMNS, _LINES, _BREAKS_AFTER = 112, 28, 8
_REDRAW = re.compile(r"\r\x1b\[2K((?:\x1b\[1A\x1b\[2K)*)")  # with this, rich erases the dashboard to draw it again
_PAGE = (
    '<pre style="display:inline-block;margin:0;padding:16px;font:14px/16px DejaVu Sans Mono;{colours}">{{code}}</pre>'
)


def train(out: Path, *, breaks: bool) -> nibble.Run:
    broken = out.with_name("broken")

    def reward(answer: str, reference: str) -> float:
        if broken.exists() and os.urandom(1)[0] < 100:
            raise nibble.SandboxError("image python-runner:3.11 not found")
        return sums.reward(answer, reference)

    batch = {"prompts": sums.PROMPTS, "answers_per_prompt": sums.ANSWERS}
    schedule = {"updates": sums.UPDATES, "checkpoint_every": 3}
    sampling = {"max_new_tokens": sums.NEW_TOKENS}
    run = nibble.train(
        w.MODEL, reward, sums.rows(1)[0], gpus=0, out=out, batch=batch, schedule=schedule, sampling=sampling
    )
    while breaks and run.status == "open" and len(run.sql("from steps")) < _BREAKS_AFTER:
        time.sleep(1)
    if breaks:
        broken.touch()
    return run.wait()


def terminal_html(run: nibble.Run) -> str:
    """Returns the last lines that `nibble watch` leaves on a terminal, as a web page."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": str(_COLUMNS), "LINES": "60", "TERM": "xterm-256color"}
    watch = subprocess.Popen([sys.executable, "-m", "nibble", "watch", run.path], stdout=theirs, env=environment)
    os.close(theirs)
    written = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:  # Linux ends a terminal with an error
        while more := terminal.read(1 << 16):
            written += more
    watch.wait()
    screen, *rest = _REDRAW.split(re.sub(r"\x1b\[\?25[lh]", "", written.decode()).replace("\r\n", "\n"))
    for moves, text in zip(rest[::2], rest[1::2], strict=True):
        screen = "".join(f"{line}\n" for line in screen.split("\n")[: -1 - moves.count("[1A")]) + text
    with Path(os.devnull).open("w") as nowhere:
        console = Console(file=nowhere, record=True, width=_COLUMNS)
        console.print(Text.from_ansi("\n".join(screen.strip().split("\n")[1:][-_LINES:])))
    page = '<meta charset="utf-8">' + _PAGE.format(colours="color:#e8ecee;background:#0f1416")
    return console.export_html(theme=MONOKAI, inline_styles=True, code_format=page)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "": train(Path(folder, "sums"), breaks=False),
            "-polluted": train(Path(folder, "sums-broken"), breaks=True),
        }
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            for suffix, run in runs.items():
                page = browser.new_page(
                    color_scheme="dark", viewport={"width": 1200, "height": 1360 if suffix else 870}
                )
                page.set_content(terminal_html(run))
                page.locator("pre").screenshot(path=_DOCS / f"watch{suffix}.png")
                page.goto(run.write_report().as_uri())
                page.screenshot(path=_DOCS / f"report{suffix}.png")


if __name__ == "__main__":
    main()
