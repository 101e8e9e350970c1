"""What users' programs depend on. `python -m tests.test_surface` adds what is new to surface.txt."""

import dataclasses
import importlib
import inspect
from pathlib import Path
from unittest.mock import Mock

import typer

import nibble
from nibble.audit.report import Evaluation, Report
from nibble.audit.verify import Verdict
from nibble.backends.bundled.server import bodies
from nibble.backends.bundled.server.routes import make_app
from nibble.backends.validation import fields
from nibble.cli import app

HERE = Path(__file__).parent
MODULES = ("", ".env", ".detect", ".backends", ".backends.trl")
TABLES = "rollouts eval_rollouts steps rank_steps evals alarms warnings canaries events checkpoints runs"
ADAPTERS = ("verl.record", "art.log_groups", "verifiers.log_episodes", "verifiers.environment")


def signature(name, function):
    """A line a parameter, so that one more is an addition. Position matters unless it is keyword-only."""
    yield f"{name}()"
    for place, p in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        where = {p.KEYWORD_ONLY: "", p.VAR_KEYWORD: "**", p.VAR_POSITIONAL: "*"}.get(p.kind, f"{place}: ")
        plain = isinstance(p.default, str | int | float | tuple | None)
        yield f"{name}({where}{p.name}{'' if p.default is p.empty else f'={p.default!r}' if plain else '=...'})"


def described(name, thing):
    if not inspect.isclass(thing):
        yield from signature(name, thing)
    elif issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-2])
    else:
        yield from members(name, thing)


def members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if field.name[0] != "_")
    for attribute, member in inspect.getmembers(kind):
        if attribute[0] != "_" or attribute == "__call__":
            if inspect.isfunction(member):
                yield from signature(f"{name}.{attribute}", member)
            elif isinstance(member, property):
                yield f"{name}.{attribute}"


def python():
    for module in map(importlib.import_module, (f"nibble{name}" for name in MODULES)):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for name in ADAPTERS:
        module, function = name.split(".")
        found = getattr(importlib.import_module(f"nibble.backends.{module}"), function)
        yield from signature(f"nibble.backends.{name}", found)
    # Users make these themselves. nibble makes the other classes, so their constructors are free to change.
    env = nibble.env
    for kind in (nibble.Client, nibble.detect.Detector, env.CodeReward, env.Judge, env.Rubric, env.Sandbox):
        yield from signature(kind.__name__, kind)
    for kind in (Verdict, Report, Evaluation):
        yield from members(kind.__name__, kind)
    yield from (f"setting {name}" for name, _ in fields())


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"nibble {name} {spelling}" for option in command.params for spelling in option.opts)


def routes():
    for route in make_app(*[Mock()] * 5, None).routes:
        yield from (f"{method} {route.path}" for method in route.methods)
    for body in (bodies.Completion, bodies.Training, bodies.Scored):
        yield from (f"body {body.__name__}.{name}" for name in body.model_fields)


def columns():
    run = nibble.open(HERE / "format-1.zip")
    for table in TABLES.split():
        for name, kind in run.sql(f"select column_name, column_type from (describe {table})").to_numpy():
            yield f"column {table}.{name} {kind}"


def surface():
    return {*python(), *commands(), *routes(), *columns()}


def pinned():
    return set((HERE / "surface.txt").read_text().splitlines())


def test_nothing_public_is_lost_and_nothing_becomes_public_by_accident():
    found = surface()
    assert sorted(pinned() - found) == []
    assert sorted(found - pinned()) == []


if __name__ == "__main__":
    (HERE / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
