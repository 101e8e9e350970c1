"""The env fingerprint: follows a reward or a tool to all of the user's code and values that it reaches."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import platform
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import nibble
from nibble.core.fingerprint import bytecode, classes, origins
from nibble.core.fingerprint.bytecode import Import, Key, Use
from nibble.core.fingerprint.capture import Capture
from nibble.core.fingerprint.manifest import Fingerprint, Json, finish, local_name, printable, tagged, type_name
from nibble.core.fingerprint.origins import Origin, is_user_class, namespace_of, origin
from nibble.core.fingerprint.sources import NoSourceError, source_of

MAX_DEFINITIONS = 2000

# These say where code lives, not what it does.
_WHEREABOUTS = frozenset({"__name__", "__file__", "__package__", "__spec__", "__loader__", "__builtins__"})
_MISSING = object()


def env_fingerprint(**roots: object) -> Fingerprint:
    """Fingerprint the code behind each root, as in `env_fingerprint(reward=grade, tools=[search])`.

    This imports the user's own modules that the code would import when called. It calls none of the roots.
    """
    walk = _Walk()
    given = {name: root for name, root in sorted(roots.items()) if root is not None}
    if not given:
        walk.gaps.append("no reward or other code was given")
    written = {printable(name): walk.capture.named(None, root, name) for name, root in given.items()}
    code = walk.definitions()
    return finish("env", walk.gaps, roots=written, code=code, packages=walk.packages())


class _Walk:
    def __init__(self) -> None:
        self.gaps: list[str] = []
        self.capture = Capture(self)
        self._found: list[tuple[str, Any]] = []  # holding each object keeps its id from being reused
        self._names: dict[int, str] = {}
        self._libraries: list[Mapping[str, Any]] = []
        self._nibble_parts: list[object] = []

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        lists: list[list[Any]] = [self.gaps, self._found, self._libraries, self._nibble_parts]
        sizes = [len(found) for found in lists]
        try:
            yield
        except Exception:
            for found, size in zip(lists, sizes, strict=True):
                del found[size:]
            self._names = {id(value): name for name, value in self._found}
            raise

    def is_users(self, value: object) -> bool:
        return type(value) is FunctionType and origin(value.__globals__) is Origin.USER

    def reference(self, value: Any, where: str) -> Json | None:
        kind = type(value)
        if kind is FunctionType:
            if self.is_users(value):
                return self._defined(value, value.__code__.co_qualname)
            name = local_name(value.__code__.co_qualname)
            reference = self._imported(value.__globals__, name, value)
            # What a library's factory or decorator returns carries its arguments in its closure.
            made = "<locals>" in value.__code__.co_qualname and not _is_exported(value)
            return self._defined(value, name) if made else reference
        if issubclass(kind, type):
            if is_user_class(value):
                return self._defined(value, value.__qualname__)
            return self._imported(origins.home_of(value), local_name(value.__qualname__), value)
        if issubclass(kind, ModuleType):
            namespace = namespace_of(value)
            if origin(namespace) is Origin.USER:
                return self._defined(value, "<module>")
            return self._imported(namespace, "", None)
        if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None):
            home = origins.locate(value.__module__ or "builtins") or {}
            if origin(home) is Origin.USER:
                self.gaps.append(f"{where} is compiled code of the user's own")
            return self._imported(home, value.__name__, None)
        return None

    def _defined(self, value: object, qualified: str) -> Json:
        if id(value) not in self._names:
            if len(self._found) >= MAX_DEFINITIONS:
                self.gaps.append(f"only the first {MAX_DEFINITIONS} functions and classes are recorded")
                return tagged("opaque", type=type_name(value))
            # Module names are left out: the same file is `__main__` in one process and `reward` in another.
            base = local_name(qualified)
            namesakes = sum(name.partition("#")[0] == base for name in self._names.values())
            self._names[id(value)] = f"{base}#{namesakes + 1}" if namesakes else base
            self._found.append((self._names[id(value)], value))
        return tagged("code", name=self._names[id(value)])

    def _imported(self, home: Mapping[str, Any], name: str, value: object) -> Json:
        self._libraries.append(home)
        if value is not None and origin(home) is Origin.NIBBLE:
            self._nibble_parts.append(value)
        return tagged("import", name=printable(f"{home.get('__name__', '')}.{name}".strip(".")))

    def definitions(self) -> dict[str, Json]:
        written = {}
        for name, value in self._found:  # grows as it is read
            try:
                if isinstance(value, FunctionType):
                    parts = self._function(name, value)
                elif isinstance(value, type):
                    parts = self._class(name, value)
                else:
                    parts = self._module(name, value)
            except Exception as error:  # noqa: BLE001 - metaclasses and lazy modules are the user's code
                self.gaps.append(f"{name} raised {type_name(error)} when read")
                parts = {}
            written[name] = {section: part for section, part in parts.items() if part}
        return written

    def _values(self, owner: str, values: Mapping[str, object], home: Mapping[str, Any]) -> dict[str, Json]:
        return {
            printable(name): self.capture.named(name, values[name], f"{name} in {owner}", home.get("__file__"))
            for name in sorted(values)
        }

    def _class(self, name: str, kind: type) -> dict[str, Json]:
        parents = [base for base in kind.__bases__ if base is not object]
        metaclass = type(kind)
        return {
            "bases": [self.reference(base, name) for base in parents],
            "metaclass": is_user_class(metaclass) and self.reference(metaclass, name),
            "members": self._values(name, classes.members(kind), origins.home_of(kind)),
        }

    def _module(self, name: str, module: ModuleType) -> dict[str, Json]:
        """A module that is passed around whole, so that any of its names may be used."""
        namespace = namespace_of(module)
        if not str(namespace.get("__file__") or ".py").endswith((".py", ".pyc")):
            self.gaps.append(f"{namespace['__name__']} is compiled code of the user's own")
        names = {key: value for key, value in namespace.items() if key[:2] != "__" or key == "__getattr__"}
        return {"members": self._values(name, names, namespace)}

    def _function(self, name: str, function: FunctionType) -> dict[str, Json]:
        code, home = function.__code__, function.__globals__
        used, cells = bytecode.uses(code), _cells(function)
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
        own = vars(function)
        if self.is_users(function):
            written = self._text(name, function)
            reads = self._read(name, used.globals, home) | self._read(name, used.closure, cells)
            for statement in used.imports:
                reads |= self._import(name, statement, home)
        else:
            written = {"library": printable(str(home.get("__name__")))}
            reads = cells
            own = {key: own[key] for key in ("__wrapped__", "registry") if key in own}
            if "registry" in own:  # functools.singledispatch, whose closure is a cache
                reads = {}
        return written | {
            "reads": self._values(name, reads, home),
            "defaults": self._values(name, defaults | (function.__kwdefaults__ or {}), home),
            "attributes": self._values(name, {k: v for k, v in own.items() if k != "__signature__"}, home),
        }

    def _text(self, name: str, function: FunctionType) -> dict[str, Json]:
        try:
            source = source_of(function)
        except NoSourceError as reason:
            self.gaps.append(f"{name} is recorded as bytecode, because {reason}")
            return {"bytecode": bytecode.public_identity(function.__code__)}
        self.gaps += [f"{name} {blind_spot}" for blind_spot in source.blind_spots]
        return {"source": source.text}

    def _read(self, owner: str, uses: tuple[Use, ...], scope: Mapping[str, Any]) -> dict[str, object]:
        reads: dict[str, object] = {}
        for use in uses:
            if use.name in _WHEREABOUTS or not use.name.isidentifier():
                continue
            if use.name in scope:
                reads |= self._follow(use, scope[use.name])
            elif "__builtins__" in scope and not _is_builtin(use.name, scope["__builtins__"]):
                self.gaps.append(f"{owner} reads {use.name}, which is not defined yet")
        return reads

    def _follow(self, use: Use, value: Any) -> dict[str, object]:
        """The narrowest thing that `use` reads: `args.floor`, not all of `args` with its output folder."""
        taken = 0
        library: object = None
        for step in use.steps:
            if issubclass(type(value), ModuleType) and origin(namespace_of(value)) is not Origin.USER:
                self._libraries.append(namespace_of(value))
                if origin(namespace_of(value)) is not Origin.NIBBLE:
                    library = library or value
            inner = _look_up(value, step)
            if inner is _MISSING or (library and not (self.is_users(inner) or type(inner) is ModuleType)):
                break
            value, taken = inner, taken + 1
        # A library's version stands for all that is in it, except where the user has patched it.
        if library and not self.is_users(value):
            return {use.name: library} if _is_first(library, use) else {}
        return {str(Use(use.name, use.steps[:taken])): value}

    def _import(self, owner: str, statement: Import, home: Mapping[str, Any]) -> dict[str, object]:
        dots, reads = "." * statement.level, {}
        try:
            module = importlib.util.resolve_name(dots + statement.module, home.get("__package__"))
            found = origins.locate(".".join([module, *map(str, statement.bound.steps)]))
            if found is None:
                raise ModuleNotFoundError(module)
            if origin(found) in (Origin.PACKAGE, Origin.STANDARD):
                self._libraries.append(found)
                return {}
            __import__(module, fromlist=[str(step) for step in statement.bound.steps])
            bound = importlib.import_module(module if dots else statement.bound.name)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - importing runs the user's module
            self.gaps.append(f"{owner} imports {dots}{statement.module}, which raised {type_name(error)}")
            return {}
        for steps in statement.uses:
            reads |= self._follow(Use(statement.bound.name, (*statement.bound.steps, *steps)), bound)
        return {f"import {dots}{name.lstrip('.')}": value for name, value in reads.items()}

    def packages(self) -> dict[str, str]:
        self._search_nibble()
        found = {"python": platform.python_version()}
        for home in {id(home): home for home in self._libraries}.values():
            top = str(home.get("__name__")).partition(".")[0]
            if (kind := origin(home)) is Origin.NIBBLE:
                found["nibble-rl"] = nibble.__version__
            elif kind is Origin.PACKAGE:
                versions = origins.versions(home)
                found |= versions
                if not versions:
                    self.gaps.append(f"the package {top} has no record of its version")
        return found

    def _search_nibble(self) -> None:
        """nibble's own code is not stored, but the packages that it calls decide rewards too."""
        seen: dict[int, object] = {}
        while self._nibble_parts:
            part = self._nibble_parts.pop()
            if seen.setdefault(id(part), self) is not self:
                continue
            seen[id(part)] = part
            with contextlib.suppress(Exception):
                for value in self._reached_by(part):
                    self._note(value)

    def _reached_by(self, part: Any) -> list[object]:
        if isinstance(part, type):
            return [*part.__bases__, *vars(part).values()]
        used = bytecode.uses(part.__code__)
        gaps = len(self.gaps)
        reads = self._read("nibble", used.globals, part.__globals__) | _cells(part)
        del self.gaps[gaps:]
        for statement in used.imports:
            reads |= self._import(part.__qualname__, statement, part.__globals__)
        return [*reads.values(), *(part.__defaults__ or ())]

    def _note(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._imported(value.__globals__, "", value)
        elif isinstance(value, type):
            self._imported(origins.home_of(value), "", value)
        elif isinstance(value, ModuleType):
            self._libraries.append(namespace_of(value))
        else:
            self._note(type(value))
        for name in ("__wrapped__", "fget", "func"):
            if not isinstance(value, type | ModuleType) and callable(inner := getattr(value, name, None)):
                self._note(inner)


def _is_first(library: object, use: Use) -> bool:
    return True


def _is_exported(function: FunctionType) -> bool:
    """Whether a library offers this very function under its name, though a decorator made it."""
    home = origins.sys.modules.get(str(function.__module__))
    if not isinstance(home, ModuleType) or origins.is_user_module(home):
        return False
    first, *rest = function.__qualname__.split(".")
    found = functools.reduce(lambda o, name: getattr(o, name, None), rest, namespace_of(home).get(first))
    return found is function


def _is_builtin(name: str, builtins: Any) -> bool:
    return name in (builtins if isinstance(builtins, dict) else vars(builtins))


def _cells(function: FunctionType) -> dict[str, object]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            cells[name] = cell.cell_contents
    return cells


def _look_up(holder: Any, step: str | Key) -> object:
    """`holder.step` or `holder[step]` where that is plain storage, and no code has a say."""
    kind = type(holder)
    if isinstance(step, Key):
        return holder.get(step.value, _MISSING) if kind is dict else _MISSING
    if issubclass(kind, ModuleType):
        if origin(namespace_of(holder)) is Origin.NIBBLE:
            return getattr(holder, step, _MISSING)
        return namespace_of(holder).get(step, _MISSING)
    if issubclass(kind, type) or callable(holder) or hasattr(kind, "__nibble_fingerprint__"):
        return _MISSING
    if isinstance(inspect.getattr_static(kind, "__getattribute__"), FunctionType):
        return _MISSING
    if inspect.isdatadescriptor(inspect.getattr_static(kind, step, None)):
        return _MISSING
    try:
        return object.__getattribute__(holder, "__dict__").get(step, _MISSING)
    except AttributeError:
        return _MISSING
