"""What a user's class consists of, without the members that Python and class builders generate."""

import dataclasses
import enum
import sys
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from nibble.core.fingerprint.origins import Origin, origin

# Other double-underscore data is bookkeeping, some of it with line numbers and module names.
_MEANINGFUL_DUNDERS = frozenset({"__doc__", "__slots__"})
_BOOKKEEPING = frozenset({"_abc_impl", "_is_protocol", "_is_runtime_protocol"})


def members(kind: type) -> dict[str, object]:
    """The methods, attributes and declared fields of `kind` itself, as they are now."""
    found = {name: member for name, member in vars(kind).items() if _is_written(kind, name, member)}
    if issubclass(kind, enum.Enum):
        found = {name: member for name, member in found.items() if name[0] != "_" or _is_users(member)}
        return found | {name: member.value for name, member in kind.__members__.items()}
    if "__dataclass_fields__" in vars(kind):
        options = vars(kind)["__dataclass_params__"]
        found["<options>"] = {name: getattr(options, name) for name in ("eq", "frozen", "order")}
        found["<fields>"] = {field.name: _dataclass_field(field) for field in dataclasses.fields(kind)}
    elif issubclass(kind, tuple) and "_fields" in vars(kind):
        found = {name: member for name, member in found.items() if name[:6] == "_field" or _is_users(member)}
    elif (pydantic := sys.modules.get("pydantic")) and issubclass(kind, pydantic.BaseModel):
        model: Any = kind
        found["<fields>"] = {name: dict(field.__repr_args__()) for name, field in model.model_fields.items()}
    return found


def _dataclass_field(field: "dataclasses.Field[object]") -> dict[str, object]:
    parts = {"default": field.default, "factory": field.default_factory}
    return {name: part for name, part in parts.items() if part is not dataclasses.MISSING}


def _is_written(kind: type, name: object, member: object) -> bool:
    if not isinstance(name, str) or name in _BOOKKEEPING:
        return False
    if isinstance(member, GetSetDescriptorType | MemberDescriptorType):
        return False
    if not (name.startswith("__") and name.endswith("__")):
        return True
    if name in _MEANINGFUL_DUNDERS:
        # Dataclasses and named tuples make up a docstring from their signature.
        return bool(member) and not (isinstance(member, str) and member.startswith(f"{kind.__name__}("))
    if name.startswith("__annotate"):
        return False
    generates = any(mark in vars(kind) for mark in ("__dataclass_fields__", "__attrs_attrs__", "_fields"))
    if generates and isinstance(function := getattr(member, "__func__", member), FunctionType):
        file = function.__code__.co_filename
        # A method of a class typed after `python -c` comes from "<string>" too, but is not nested.
        made = file == "<string>" and not function.__code__.co_qualname.endswith(f"{kind.__name__}.{name}")
        return _is_users(member) and not made and not file.startswith("<attrs")
    return _is_users(member) or (callable(member) and not isinstance(member, type) and name == "__call__")


def _is_users(member: object) -> bool:
    """Whether a member is a method that the user wrote, perhaps behind a decorator."""
    for _ in range(10):
        if isinstance(member, FunctionType) and origin(member.__globals__) is Origin.USER:
            return True
        inner = (getattr(member, name, None) for name in ("__wrapped__", "fget", "func"))
        if (member := next((part for part in inner if part is not None), None)) is None:
            break
    return False
