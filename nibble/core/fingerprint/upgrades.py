"""Separates the changes that upgrading nibble makes to an env manifest from the user's own changes."""

import json

from nibble.core.fingerprint.manifest import TAG, Json
from nibble.core.values import canonical

_NIBBLE = "nibble-rl"


def without_upgrade(old: bytes, new: bytes) -> tuple[bytes, bytes]:
    """Returns two env manifests without the parts that follow from nibble's own version.

    Those are its version number, the modules in which its rewards lie, and which packages they reach. A package
    that both manifests list must still have one version, and all of the user's code and values remain.
    """
    before, after = (_without_modules(json.loads(manifest)) for manifest in (old, new))
    if _NIBBLE in before["packages"] and _NIBBLE in after["packages"]:
        shared = (before["packages"].keys() & after["packages"].keys()) - {_NIBBLE}
        for side in (before, after):
            side["packages"] = {name: side["packages"][name] for name in shared}
    return canonical(before), canonical(after)


def _without_modules(value: Json) -> Json:
    if isinstance(value, list):
        return [_without_modules(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get(TAG) == "import" and value["name"].startswith("nibble."):
        return value | {"name": f"nibble.{value['name'].rpartition('.')[2]}"}
    return {key: _without_modules(item) for key, item in value.items()}
