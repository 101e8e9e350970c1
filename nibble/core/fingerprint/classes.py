"""Lists the members of a user's class, without those that Python or a class builder generates."""

import dataclasses
import enum
import sys
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from nibble.core.fingerprint.origins import is_user_function

# Other double-underscore data is bookkeeping, some of it with line numbers and module names.
_MEANINGFUL_DUNDERS = frozenset({"__doc__", "__slots__"})
_BUILDER_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "_fields")
_BOOKKEEPING = frozenset({"_abc_impl", "_is_protocol", "_is_runtime_protocol"})


def members(kind: type) -> dict[str, object]:
    """Returns the current methods, attributes and declared fields of the class `kind`, without inherited ones."""
    found = {name: member for name, member in vars(kind).items() if _is_written(kind, name, member)}
    if issubclass(kind, enum.Enum):
        found = {name: member for name, member in found.items() if name[0] != "_" or _users_method(member)}
        return found | {name: member.value for name, member in kind.__members__.items()}
    if "__dataclass_fields__" in vars(kind):
        options = vars(kind)["__dataclass_params__"]
        found["<options>"] = {name: getattr(options, name) for name in ("eq", "frozen", "order")}
        found |= _declared({name: _dataclass_field(f) for name, f in vars(kind)["__dataclass_fields__"].items()})
    elif "__attrs_attrs__" in vars(kind):
        parts = ("default", "converter", "validator")
        fields = vars(kind)["__attrs_attrs__"]
        found |= _declared({field.name: {part: getattr(field, part) for part in parts} for field in fields})
    elif issubclass(kind, tuple) and "_fields" in vars(kind):
        made = {*vars(kind)["_fields"], "_make", "_replace", "_asdict", "__new__"}
        found = {name: member for name, member in found.items() if name not in made}
    elif (pydantic := sys.modules.get("pydantic")) and issubclass(kind, pydantic.BaseModel):
        model: Any = kind
        found |= _declared({name: _model_field(field) for name, field in model.model_fields.items()})
    return found


def _declared(fields: dict[str, dict[str, object]]) -> dict[str, object]:
    """Splits field declarations from their defaults, which are keyed by field name so that secrets are recognised."""
    defaults = {name: field.pop("default") for name, field in fields.items() if "default" in field}
    return {"<fields>": fields, "<defaults>": defaults}


def _model_field(field: Any) -> dict[str, object]:
    return dict(sorted((dict(field.__repr_args__()) | {"annotation": field.annotation}).items()))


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
    method = _users_method(member)
    if method and any(mark in vars(kind) for mark in _BUILDER_MARKS):
        code = method.__code__
        # A method typed after `python -c` comes from "<string>" too, but it was compiled inside its class.
        return not code.co_filename.startswith(("<string>", "<attrs")) or f"{kind.__name__}." in code.co_qualname
    return bool(method) or name == "__call__"


def _users_method(member: object) -> FunctionType | None:
    """Returns the user's function behind a class member and its decorators, or None if there is none."""
    for _ in range(10):
        if is_user_function(member):
            return member
        inner = (getattr(member, name, None) for name in ("__wrapped__", "fget", "func"))
        if (member := next((part for part in inner if part is not None), None)) is None:
            break
    return None
