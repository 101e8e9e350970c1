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
from types import CodeType, FunctionType

from nibble.core.fingerprint import bytecode
from nibble.core.fingerprint.syntax import Definition, Source, read_definition

_IMMUTABLE_SYNTAX = (ast.Constant, ast.Tuple, ast.Load, ast.UnaryOp, ast.USub)


class NoSourceError(Exception):
    """A function's source is unavailable or no longer matches its bytecode. The message says which."""


def source_of(function: FunctionType) -> Source:
    code = function.__code__
    wanted, edited = bytecode.identity(code), False
    for text in _texts(function):
        edited = edited or not code.co_filename.startswith("<")
        for node in _definitions(text, code, wanted):
            if _signature_agrees(node, function):
                return read_definition(text, node)
    if edited:
        raise NoSourceError("its file no longer matches the code that was imported")
    raise NoSourceError("its source is not available")


def _texts(function: FunctionType) -> Iterator[str]:
    """Yields each text that may define the function: a `python -c` argument, its file, or a cached notebook cell."""
    name = function.__code__.co_filename
    if name == "<string>" and sys.argv[:1] == ["-c"] and len(sys.orig_argv) > len(sys.argv):
        yield sys.orig_argv[-len(sys.argv)]
    if name.startswith("<") and name not in linecache.cache:
        # cloudpickle, and so Ray, drops the file's name from the code but keeps it in the globals.
        name = str(function.__globals__.get("__file__", name))
    # Asked first so that linecache keeps this version, should the file be edited later.
    remembered = "".join(linecache.getlines(name, function.__globals__))
    try:
        with tokenize.open(name) as file:
            current = file.read()
    except (OSError, ValueError, SyntaxError):
        current = ""
    yield from filter(None, dict.fromkeys([current, remembered]))


def _definitions(text: str, code: CodeType, wanted: str) -> Iterator[Definition]:
    """Yields the `def` and `lambda` nodes in the source `text` that compile to `code`, the nearest by line first.

    `wanted` is `bytecode.identity(code)`, the digest that a node's bytecode must have.
    """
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
    """Compiles source `text` with the compiler `flags`, as a whole or one top-level statement at a time.

    Returns each (enclosing, nested) pair of code objects, and the `def` and `lambda` nodes by their first line. Both
    are empty if the text does not compile.
    """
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
    """Returns whether the literal defaults and built-in annotations in the source `node` match those of `function`.

    Comparing bytecode would miss an edit to either, since it holds neither.
    """
    positional = function.__defaults__ or ()
    if len(positional) != len(node.args.defaults):
        return False
    live = (*positional, *(function.__kwdefaults__ or {}).values())
    written = (*node.args.defaults, *filter(None, node.args.kw_defaults))
    for value, default in zip(live, written, strict=False):
        if all(isinstance(part, _IMMUTABLE_SYNTAX) for part in ast.walk(default)):
            try:
                literal = ast.literal_eval(default)
            except ValueError:  # such as `-True`
                continue
            if type(value) is not type(literal) or value != literal:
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
