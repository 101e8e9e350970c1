"""Finds the `vllm` command, and says whether it belongs to this Python environment."""

import importlib.util
import shutil
import sys
from pathlib import Path


def find_command(named: str | None) -> str | None:
    """Beside this Python first, since an environment need not be activated."""
    found = shutil.which(Path(named).expanduser()) if named else _beside() or shutil.which("vllm")
    return found and str(Path(found).absolute())


def is_beside(command: str) -> bool:
    return command == _beside() and importlib.util.find_spec("vllm") is not None


def _beside() -> str | None:
    return shutil.which("vllm", path=Path(sys.executable).parent)
