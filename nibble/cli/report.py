"""`nibble report`: a run's summary."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    run: Annotated[Path, typer.Argument(help="The run's folder, or a published copy.")],
    gpu_hour: Annotated[float | None, typer.Option(min=0, help="Dollars for one GPU for an hour.")] = None,
    hours_without_alarm: Annotated[
        float, typer.Option(min=0, help="How long a fault would have gone unnoticed.")
    ] = 8.0,
    recovery_hours: Annotated[float, typer.Option(min=0, help="How long it takes to mend one.")] = 0.5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print a run's hours, cost, outcomes, accuracy and alarms.

    Example: nibble report runs/demo
    """
    from nibble.audit.run import Run

    report = Run(run).report(
        gpu_hour=gpu_hour, hours_without_alarm=hours_without_alarm, recovery_hours=recovery_hours
    )
    print(report.to_json() if as_json else report)
