"""Finds a function's source, and trusts it only if it compiles to the code that is running.

`inspect.getsource` reads whatever the file holds now, which may have been edited since it was imported.
"""

import __future__

import ast
import builtins
import dis
import functools
import linecache
import sys
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from nibble.core.fingerprint import bytecode
from nibble.core.fingerprint.manifest import hides, printable
from nibble.core.secrets import MARKER

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_ENVIRONMENT_READERS = frozenset({"os.getenv", "getenv", "os.environ.get", "environ.get"})
_NAME_FINDERS = frozenset({"globals", "__import__", "import_module", "importlib.import_module"})
_FILE_READERS = ("read_text", "read_bytes", "read_csv", "read_json", "read_parquet", "loadtxt")
_PROGRAM_STARTERS = (
    *(f"subprocess.{name}" for name in ("run", "call", "check_call", "check_output", "Popen")),
    *("os.system", "os.popen", "create_subprocess_exec", "create_subprocess_shell"),
)


@dataclass(frozen=True)
class Source:
    """A function's text without decorators or secrets, and what it does that no fingerprint can follow."""

    text: str
    blind_spots: tuple[str, ...]


class NoSourceError(Exception):
    """Why a function's source cannot be shown."""


def source_of(function: FunctionType) -> Source:
    code = function.__code__
    wanted, edited = bytecode.identity(code), False
    for text in _texts(function):
        edited = edited or code.co_filename != "<string>"
        for node in _definitions(text, code, wanted):
            if _signature_agrees(node, function):
                return Source(_excerpt(text, node), tuple(sorted(set(_blind_spots(node)))))
    if edited:
        raise NoSourceError("its file no longer matches the code that was imported")
    raise NoSourceError("its source is not available")


def _texts(function: FunctionType) -> Iterator[str]:
    """Every text that may hold the function: the file, what linecache kept (notebook cells), `python -c`."""
    name = function.__code__.co_filename
    # Asked first so that linecache keeps this version, should the file be edited later.
    remembered = "".join(linecache.getlines(name, function.__globals__))
    try:
        with tokenize.open(name) as file:
            current = file.read()
    except (OSError, ValueError, SyntaxError):
        current = ""
    yield from filter(None, dict.fromkeys([current, remembered]))
    if name == "<string>" and sys.argv[:1] == ["-c"] and len(sys.orig_argv) > len(sys.argv):
        yield sys.orig_argv[-len(sys.argv)]


def _definitions(text: str, code: CodeType, wanted: str) -> Iterator[Definition]:
    """The definitions in `text` that compile to `code`, the one nearest to its line first."""
    flags = code.co_flags & __future__.annotations.compiler_flag
    # IPython compiles a cell one statement at a time, which can give different bytecode.
    for by_statement in (False, True):
        blocks, nodes = _compiled(text, flags, by_statement)
        namesakes = [(parent, child) for parent, child in blocks if child.co_name == code.co_name]
        for parent, child in sorted(namesakes, key=lambda pair: _distance(pair[1], code)):
            if bytecode.identity(child) == wanted:
                yield from _nodes_of(child, parent, nodes)


def _distance(candidate: CodeType, code: CodeType) -> tuple[int, bool]:
    return abs(candidate.co_firstlineno - code.co_firstlineno), candidate != code


@functools.lru_cache(maxsize=32)
def _compiled(
    text: str, flags: int, by_statement: bool
) -> tuple[list[tuple[CodeType, CodeType]], dict[int, list[Definition]]]:
    """Each code object in `text` with its parent, and the definitions by their first line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            units = [ast.Module([statement], []) for statement in tree.body] if by_statement else [tree]
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            modules = [compile(unit, "<nibble>", "exec", flags, dont_inherit=True) for unit in units]
    except (SyntaxError, ValueError, RecursionError):
        return [], {}
    parents = [parent for module in modules for parent in bytecode.nested(module)]
    blocks = [(parent, child) for parent in parents for child in parent.co_consts if type(child) is CodeType]
    nodes: dict[int, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            nodes.setdefault(first, []).append(node)
    return blocks, nodes


def _nodes_of(code: CodeType, parent: CodeType, nodes: dict[int, list[Definition]]) -> list[Definition]:
    line = [node for node in nodes.get(code.co_firstlineno, ()) if getattr(node, "name", "<lambda>") == code.co_name]
    if len(line) < 2:
        return line
    # Several lambdas share the line. The instruction that loads one has its column.
    loads = [step.positions for step in dis.get_instructions(parent) if step.argval is code]
    return [node for node in line if any(at and at.col_offset == node.col_offset for at in loads)]


def _signature_agrees(node: Definition, function: FunctionType) -> bool:
    """Defaults and annotations are no part of the code object, so an edit to one is checked apart."""
    positional = function.__defaults__ or ()
    if len(positional) != len(node.args.defaults):
        return False
    live = (*positional, *(function.__kwdefaults__ or {}).values())
    written = (*node.args.defaults, *filter(None, node.args.kw_defaults))
    for value, default in zip(live, written, strict=False):
        if isinstance(default, ast.Constant) and (type(value), value) != (type(default.value), default.value):
            return False
    if "__wrapped__" in vars(function):
        return True  # its annotations are those of the function that it wraps
    for argument in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
        if isinstance(name := argument.annotation, ast.Name) and name.id not in function.__globals__:
            expected = vars(builtins).get(name.id)
            if expected and _annotation(function, argument.arg, expected) not in (expected, name.id):
                return False
    return True


def _annotation(function: FunctionType, argument: str, otherwise: object) -> object:
    try:
        return function.__annotations__.get(argument, otherwise)
    except NameError:  # from Python 3.14, annotations are evaluated only now
        return otherwise


def _excerpt(text: str, node: Definition) -> str:
    # Columns in the tree count UTF-8 bytes.
    lines = [line.encode(errors="surrogatepass") for line in text.split("\n")]
    lines = lines[node.lineno - 1 : node.end_lineno]
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    lines[-1] = lines[-1][: node.end_col_offset]
    inner = [part for child in (node.args, *_body(node)) for part in ast.walk(child)]
    secrets = {value for name, value in _named_literals(inner) if hides(name, value.value)}
    for secret in sorted(secrets, key=lambda at: (at.lineno, at.col_offset), reverse=True):
        first, last = secret.lineno - node.lineno, (secret.end_lineno or 0) - node.lineno
        hidden = lines[first][: secret.col_offset] + f'"{MARKER}"'.encode() + lines[last][secret.end_col_offset :]
        lines[first : last + 1] = [hidden, *[b"\0"] * (last - first)]
    lines[0] = lines[0][node.col_offset :]
    # Indentation inside a string is part of the string.
    strings = [part for part in inner if isinstance(part, ast.Constant | ast.JoinedStr)]
    verbatim = {row - node.lineno for s in strings for row in range(s.lineno + 1, (s.end_lineno or 0) + 1)}
    kept = [line if row in verbatim else line.removeprefix(indent) for row, line in enumerate(lines)]
    return printable(b"\n".join(line for line in kept if line != b"\0").decode(errors="replace"))


def _body(node: Definition) -> list[ast.AST]:
    return [node.body] if isinstance(node, ast.Lambda) else list(node.body)


def _named_literals(nodes: list[ast.AST]) -> Iterator[tuple[object, ast.Constant]]:
    """String literals with the name that each is given: `name = "x"`, `f(name="x")`, `{"name": "x"}`."""
    for node in nodes:
        pairs: list[tuple[object, ast.AST | None]] = []
        if isinstance(node, ast.Assign):
            pairs = [(_label(target), node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign):
            pairs = [(_label(node.target), node.value)]
        elif isinstance(node, ast.keyword):
            pairs = [(node.arg, node.value)]
        elif isinstance(node, ast.Dict):
            pairs = [(_label(key), value) for key, value in zip(node.keys, node.values, strict=True)]
        elif isinstance(node, ast.arguments):
            names = [argument.arg for argument in (*node.posonlyargs, *node.args, *node.kwonlyargs)]
            pairs = list(zip(reversed(names), reversed([*node.defaults, *node.kw_defaults]), strict=False))
        elif isinstance(node, ast.Call) and len(node.args) == 2 and _callee(node) in _ENVIRONMENT_READERS:
            pairs = [(_label(node.args[0]), node.args[1])]
        for name, value in pairs:
            if isinstance(value, ast.Constant) and isinstance(value.value, str | bytes):
                yield name, value


def _label(node: ast.AST | None) -> object:
    if isinstance(node, ast.Subscript):
        return _label(node.slice) if isinstance(node.slice, ast.Constant) else None
    return next((getattr(node, field) for field in ("id", "attr", "value") if hasattr(node, field)), None)


def _callee(call: ast.Call) -> str:
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    if isinstance(call.func, ast.Name) or isinstance(owner, ast.Name | ast.Attribute):
        return ast.unparse(call.func)
    return f".{getattr(call.func, 'attr', '')}"


def _blind_spots(node: Definition) -> Iterator[str]:
    for part in (part for statement in _body(node) for part in ast.walk(statement)):
        if isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Load):
            if isinstance(part.value, ast.Name | ast.Attribute) and _label(part.value) == "environ":
                yield from _environment_read(part.slice)
        elif isinstance(part, ast.Call):
            yield from _blind_call(part, _callee(part))


def _blind_call(call: ast.Call, callee: str) -> Iterator[str]:
    if callee in _ENVIRONMENT_READERS and call.args:
        yield from _environment_read(call.args[0])
    elif callee in _NAME_FINDERS or (callee in ("eval", "exec") and len(call.args) + len(call.keywords) == 1):
        yield f"reaches code by name at run time, with {callee}()"
    elif callee.endswith(_PROGRAM_STARTERS):
        yield "starts another program"
    elif callee.endswith(_FILE_READERS):
        yield "reads a file"
    elif callee == "open" or callee.endswith(".open"):
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        modes = [value.value for value in given if isinstance(value, ast.Constant)]
        if not {"w", "a", "x", "wb", "ab", "xb", "wt", "at"}.intersection(modes):
            yield "reads a file"


def _environment_read(name: ast.expr) -> Iterator[str]:
    if not isinstance(name, ast.Constant):
        yield "reads an environment variable"
    elif not hides(name.value, "0123456789abcdef"):  # a key is meant to be left out
        yield f"reads the environment variable {name.value!s}"
