"""The backends that `nibble.train` can train with, and recorders for trainers that users launch themselves."""

from nibble.backends.protocol import Backend, Session

__all__ = ["Backend", "Session"]
