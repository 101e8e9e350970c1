"""Trainers: nibble's own, others' under `nibble.train`, and recorders for those that users already run."""

from nibble.backends.protocol import Backend, Session

__all__ = ["Backend", "Session"]
