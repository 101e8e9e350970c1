"""Draws a verified run's badge. A picture proves nothing, so it comes with the command that checks the run."""

import shlex
from dataclasses import dataclass
from html import escape
from urllib.parse import quote

from nibble.audit.verify.verdict import Verdict
from nibble.core.errors import LedgerError
from nibble.core.terminal import one_line

_SHORT = 8  # hex digits of a fingerprint
_CHARACTER, _PADDING = 6.3, 9  # pixels


@dataclass(frozen=True)
class Badge:
    svg: str
    text: str
    signer: str

    def markdown(self, image: str, run: str) -> str:
        command = shlex.join(["nibble", "verify", one_line(run).replace("`", "'"), "--key", self.signer])
        return f"![{self.text}]({quote(image)})\n\nCheck it: `{command}`"


def caveats(verdict: Verdict) -> list[str]:
    flags = {
        "imported": verdict.imported,
        "text withheld": verdict.withheld,
        "partial fingerprint": verdict.partial and not verdict.imported,
        "changed on resume": verdict.changed,
        f"run {verdict.status}": verdict.status in ("stopped", "failed"),
    }
    return [name for name, raised in flags.items() if raised]


def make_badge(verdict: Verdict) -> Badge:
    if not verdict.intact:
        raise LedgerError(f"this run fails verification, so it gets no badge: {verdict.problems[0]}")
    if not (verdict.sealed and verdict.env and verdict.config and verdict.signer):
        raise LedgerError("this run is not sealed, so it gets no badge; let it end, or resume and stop it")
    notes = [note for note in caveats(verdict) if note != "imported"]
    parts = [
        ("nibble · imported run", "#6b5b2e") if verdict.imported else ("nibble · verified run", "#1a7f4b"),
        (f"env {verdict.env[:_SHORT]} · cfg {verdict.config[:_SHORT]}", "#3d444d"),
        *([(" · ".join(notes), "#9a5b00")] if notes else []),
    ]
    text, shapes, left = " · ".join(label for label, _ in parts), [], 0
    for label, colour in parts:
        length = round(len(label) * _CHARACTER)
        shapes.append(f'<rect x="{left}" width="{length + 2 * _PADDING}" height="22" fill="{colour}"/>')
        shapes.append(f'<text x="{left + _PADDING}" y="15" textLength="{length}">{escape(label)}</text>')
        left += length + 2 * _PADDING
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left}" height="22" role="img" aria-label="{escape(text)}">'
        f'<title>{escape(text)}</title><clipPath id="c"><rect width="{left}" height="22" rx="4"/></clipPath>'
        '<g clip-path="url(#c)" fill="#fff" font-family="Verdana,DejaVu Sans,sans-serif" font-size="11">'
        f"{''.join(shapes)}</g></svg>\n"
    )
    return Badge(svg, text, verdict.signer)
