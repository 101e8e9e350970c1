"""Separates the changes that upgrading nibble makes to the reward code's fingerprint from the user's own changes."""

import json

from nibble.core.fingerprint.manifest import TAG, Json
from nibble.core.values import canonical

_NIBBLE = "nibble-rl"


def without_upgrade(old: bytes, new: bytes) -> tuple[bytes, bytes]:
    """Returns two JSON manifests of reward code, without the parts that upgrading nibble alone could change.

    Those are nibble's version, the module paths of its built-in rewards and, if both manifests use nibble, packages
    that only one lists. The versions of other packages remain, as do all of the user's code and values.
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
