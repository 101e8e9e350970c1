"""`nibble key` shows the public key, or makes a new signing key."""

import json
from pathlib import Path
from typing import Annotated

import typer

from nibble.core.errors import ConfigError
from nibble.core.logs import log


def command(
    new: Annotated[bool, typer.Option("--new", help="Make a key. An existing one is never overwritten.")] = False,
    file: Annotated[Path | None, typer.Option(help="The key's file, in place of your own.")] = None,
    name: Annotated[str | None, typer.Option(help="The new key's public name, such as your domain.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Also say where the signing key is.")] = False,
) -> None:
    """Print the public key that readers pass to `nibble verify --key`.

    Runs are signed with the key in NIBBLE_KEY or NIBBLE_KEY_FILE, else with your own, which is made on first
    use under NIBBLE_HOME or your config folder. The signing key itself is never printed.

    Example: nibble key --new --name lab.example.org --file lab.key
    """
    from nibble.core import keys

    if name is not None and not new:
        raise ConfigError("--name: a key is named when it is made; add --new")
    if new:
        file = file or keys.default_key_file()
        keys.make_key(file, keys.DEFAULT_NAME if name is None else name)
        log.info(f"saved a new signing key as {file}; keep it secret, and keep a backup")
    public = str(keys.signing_key(file).public)
    typer.echo(json.dumps({"key": public, "source": keys.find_key(file)[1]}, indent=2) if as_json else public)
