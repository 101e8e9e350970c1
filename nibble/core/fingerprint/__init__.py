"""Fingerprints a run's settings and its reward code. A fingerprint is the digest of a readable JSON manifest."""

from nibble.core.fingerprint.compare import differences
from nibble.core.fingerprint.config import config_fingerprint
from nibble.core.fingerprint.env import env_fingerprint
from nibble.core.fingerprint.manifest import Fingerprint
from nibble.core.fingerprint.origins import is_user_module

__all__ = ["Fingerprint", "config_fingerprint", "differences", "env_fingerprint", "is_user_module"]
