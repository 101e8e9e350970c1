"""Line plots for the docs, as small SVG files."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_WIDTH, _LEFT, _RIGHT, _TOP = 720, 44, 110, 28


@dataclass(frozen=True)
class Panel:
    title: str
    lines: Mapping[str, Sequence[float]]  # from 0 up, one value for each place on the x axis


def write_svg(path: Path, x_label: str, panels: Sequence[Panel], height: int = 170) -> None:
    parts, span, rise = [], _WIDTH - _LEFT - _RIGHT, height - _TOP - 22
    for number, panel in enumerate(panels):
        top = number * height + _TOP
        highest = max(max(values) for values in panel.lines.values()) or 1
        last = max(map(len, panel.lines.values())) - 1
        parts += [
            _text(_LEFT, top - 10, panel.title),
            f'<path d="M{_LEFT} {top}v{rise}h{span}" fill="none" stroke="#888"/>',
            _text(_LEFT - 5, top + 8, f"{highest:.3g}", "end"),
            _text(_LEFT - 5, top + rise, "0", "end"),
            *(
                _text(_LEFT + span * x / last, top + rise + 14, str(x), "middle")
                for x in range(0, last + 1, last // 6 + 1)
            ),
            _text(_LEFT + span + 10, top + rise + 14, x_label),
        ]
        for place, (name, values) in enumerate(panel.lines.items()):
            points = " ".join(
                f"{_LEFT + span * x / last:.0f},{top + rise * (1 - y / highest):.0f}" for x, y in enumerate(values)
            )
            colour = _COLOURS[place] if name else "#444"
            parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
            parts.append(_text(_LEFT + span + 10, top + 12 + 14 * place, name, colour=colour))
    size = f'viewBox="0 0 {_WIDTH} {height * len(panels)}" font-family="sans-serif" font-size="12"'
    body = "\n".join(['<rect width="100%" height="100%" fill="#fff"/>', *parts])
    path.write_text(f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n{body}\n</svg>\n')


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{html.escape(text)}</text>'
