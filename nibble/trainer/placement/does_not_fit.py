"""Explains why a run does not fit in memory, and finds the smallest changes that would make it fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nibble.config.machine import Machine
from nibble.config.settings import Settings
from nibble.config.shape import Shape
from nibble.trainer.placement.engine_choice import Software
from nibble.trainer.placement.plan import gigabytes
from nibble.trainer.placement.planner import make_plan

_SPLIT = ("placement.learners", "placement.engines", "placement.tensor_parallel")
_SIZES = ("batch.micro_tokens", "cache.gigabytes")
_LORA_RANK = 16


def explain_no_plan(shape: Shape, s: Settings, machine: Machine, software: Software, turns: bool) -> tuple[str, str]:
    """Returns the setting to blame, and a message with fixes, for settings for which the planner found no plan.

    `turns` says whether rollouts have several turns.
    """

    def fits(changes: dict[str, Any]) -> bool:
        gpus = changes.get("gpus", s.gpus)
        larger = replace(machine, gpus_per_node=max(machine.gpus_per_node, min(gpus, 8)))
        return make_plan(shape, s.changed(changes), larger if gpus > s.gpus else machine, software, turns) is not None

    where = (
        f"{s.gpus:,} GPU{'s' * (s.gpus > 1)} of {gigabytes(machine.gpu.memory)}"
        if s.gpus
        else f"this machine's {gigabytes(machine.memory)}"
    )
    given = [name for name in (*_SPLIT, *_SIZES) if s.value(name) is not None]
    for names in [*([name] for name in given), given] if given else ():
        if fits(dict.fromkeys(names)):
            adding = ", where learners and engines must add up to gpus" if s.gpus and names[0] in _SPLIT else ""
            return names[0], f"no layout with this value fits {where}{adding}; leave out {' and '.join(names)}"
    fixes = ", or ".join(_fixes(s, fits, turns)) or "a smaller model"
    need = f"{shape.parameters / 1e9:.3g}B parameters with answers of {s.sampling.max_new_tokens:,} tokens"
    return "gpus", f"training {need} does not fit {where}; use {fixes}"


def _fixes(s: Settings, fits: Callable[[dict[str, Any]], bool], turns: bool) -> Iterator[str]:
    def fewest_gpus(changes: dict[str, Any]) -> int | None:
        counts = (*range(1, 16), *range(16, 128, 4), *range(128, 1025, 32))
        free = dict.fromkeys(_SPLIT) | changes
        return next((count for count in counts if count > s.gpus and fits(free | {"gpus": count})), None)

    lora = {"lora.rank": _LORA_RANK}
    if not s.lora.rank and fits(lora):
        yield f"lora.rank={_LORA_RANK}"
    field = "turns.max_tokens" if turns else "sampling.max_new_tokens"
    if length := next((n for n in (s.value(field) >> k for k in (1, 2, 3)) if n and fits({field: n})), None):
        yield f"{field}={length}"
    if not s.lora.rank and not fits(lora) and (count := fewest_gpus(lora)):
        yield f"gpus={count} with lora.rank={_LORA_RANK}"
    if count := fewest_gpus({}):
        yield f"gpus={count}"
