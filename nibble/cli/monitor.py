"""`nibble monitor` follows a live run's alarms, or replays those of a finished run."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from nibble.core.errors import ConfigError
from nibble.core.terminal import plain


def command(
    run: Annotated[Path, typer.Argument(help="A run's folder, its ledger/ folder, or a published archive.")],
    alarm: Annotated[float | None, typer.Option(help="Alarm at this probability, not at the run's own.")] = None,
    healthy: Annotated[float | None, typer.Option(help="Assume this healthy failure rate, not the run's own.")] = None,
    webhook: Annotated[
        str | None, typer.Option(envvar="NIBBLE_WEBHOOK", help="Also post each alarm to this address.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if there was an alarm.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON list of alarms and warnings, once the run has ended.")
    ] = False,
) -> None:
    """Show a run's alarms, computed afresh from its ledger. A live run is followed until it ends.

    Example: nibble monitor runs/a --healthy 0.005
    """
    from nibble.api.run import Run
    from nibble.audit.live.monitor import monitor
    from nibble.config.validation import read_settings

    instead = {name: value for name, value in (("alarm", alarm), ("healthy", healthy)) if value is not None}
    if problems := read_settings({"monitor": instead | {"webhook": webhook}})[1]:
        raise ConfigError(f"--{field.partition('.')[2]}: {problem}" for field, problem in problems.items())
    found = monitor(Run(run), instead, webhook, lambda line: typer.echo(plain(line), err=as_json))
    count = sum(item.kind != "hacking" for item in found)
    if as_json:
        typer.echo(json.dumps([dataclasses.asdict(item) for item in found], indent=2))
    else:
        typer.echo(f"{count or 'No'} {'alarm' if count == 1 else 'alarms'}.")
    if check and count:
        raise typer.Exit(3)
