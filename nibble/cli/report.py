"""`nibble report`: a run's summary."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    run: Annotated[Path, typer.Argument(help="The run's folder, or a published copy.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print a run's hours, cost, outcomes and accuracy.

    Example: nibble report runs/demo
    """
    from nibble.audit.run import Run

    report = Run(run).report()
    print(report.to_json() if as_json else report)
