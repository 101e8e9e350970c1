"""Finds the `vllm` command, and says whether it belongs to this Python environment."""

import importlib.util
import shutil
import sys
from pathlib import Path


def find_command(named: str | None) -> str | None:
    """Returns the path of the `named` command, or else of `vllm` in this environment or on PATH, or None."""
    found = shutil.which(Path(named).expanduser()) if named else _in_this_environment() or shutil.which("vllm")
    return found and str(Path(found).absolute())


def is_importable(command: str) -> bool:
    return command == _in_this_environment() and importlib.util.find_spec("vllm") is not None


def _in_this_environment() -> str | None:
    return shutil.which("vllm", path=Path(sys.executable).parent)
