"""Reinforcement learning for language models that anyone can audit.

The public names load on first use, so that `import nibble` stays instant and needs no training stack.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nibble.core.errors import ConfigError, NibbleError, RunError, SandboxError

__version__ = "0.1.0"

__all__ = ["ConfigError", "NibbleError", "RunError", "SandboxError"]

_HOMES = {
    "ConfigError": "nibble.core.errors",
    "NibbleError": "nibble.core.errors",
    "RunError": "nibble.core.errors",
    "SandboxError": "nibble.core.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nibble' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
