"""TRL: `record` wraps a trainer that the user has, and `backend="trl"` builds one from nibble's settings."""

from nibble.backends.trl.recording import record

__all__ = ["record"]
