"""Says which part of nibble is not installed, and how to add it."""

import importlib.util

from nibble.core.errors import SetupError


def install(extra: str) -> str:
    """Returns advice on how to install one of nibble's pip extras, as in `run pip install "nibble-rl[train]"`."""
    from importlib.metadata import distributions

    if any(distributions(name="nibble-rl")):  # nibble is not on PyPI, so its name works only once it is installed
        return f'run pip install "nibble-rl[{extra}]"'
    return f'run pip install ".[{extra}]" in your clone of nibble'


def lacking(purpose: str, extra: str, *modules: str) -> str | None:
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return f"{purpose} needs {missing[0]}; {install(extra)}" if missing else None


def require(purpose: str, extra: str, *modules: str) -> None:
    if need := lacking(purpose, extra, *modules):
        raise SetupError(need)
