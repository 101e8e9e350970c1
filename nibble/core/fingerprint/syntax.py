"""Reads a function's syntax tree, for its text without secrets and for inputs that a fingerprint cannot capture."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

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
    """A function's source `text`, without decorators and with secrets redacted.

    `blind_spots` has a phrase for each input that a fingerprint cannot record, such as "reads a file".
    """

    text: str
    blind_spots: tuple[str, ...]


def read_definition(text: str, node: Definition) -> Source:
    return Source(_excerpt(text, node), tuple(sorted(set(_blind_spots(node)))))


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
    """Yields each string literal with the name that it is given, as in `name = "x"` or `{"name": "x"}`."""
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
        elif isinstance(part, ast.Attribute) and isinstance(part.value, ast.Name):
            if part.value.id == "sys" and part.attr in ("modules", "argv"):
                yield f"reads sys.{part.attr}"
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
