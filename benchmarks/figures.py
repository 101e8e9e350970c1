"""How the benchmarks print a figure and a table."""

import statistics
from collections.abc import Iterable, Sequence


def spread(values: Sequence[float], form: str = "{:.2f}", unit: str = "") -> str:
    """The median, and the range if there is one."""
    low, middle, high = map(form.format, (min(values), statistics.median(values), max(values)))
    return middle + unit if len(values) == 1 else f"{middle}{unit} ({low} to {high})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Each repeat is compared with its own partner, which ran beside it in time."""
    return spread([a / b for a, b in zip(above, below, strict=True)], unit="x")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n"
