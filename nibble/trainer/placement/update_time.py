"""Estimates how long one update of a planned run takes, on GPUs or on the CPU."""

from dataclasses import replace

from nibble.config.machine import Machine
from nibble.config.settings import Settings
from nibble.config.shape import Shape
from nibble.trainer.placement.memory import Workload
from nibble.trainer.placement.plan import Plan
from nibble.trainer.placement.speed import Speeds

# What one core achieved over whole updates in benchmarks/training.py, in FLOP/s, by whether products are bf16.
_CORE_FLOPS = {True: 110e9, False: 60e9}
_USEFUL_CORES = 16  # the products of a model that is small enough for a CPU gain little from more


def update_seconds(shape: Shape, s: Settings, plan: Plan, machine: Machine, share: float) -> float:
    """Returns the seconds of an update, if the mean answer is `share` of its limit, or 0 if the shape is not known."""
    if not shape.known:
        return 0.0
    work = Workload(shape, s, plan.longest, plan.gpus > 0, plan.bf16)
    return (_gpu_seconds if plan.gpus else _cpu_seconds)(work, plan, machine, share)


def _gpu_seconds(work: Workload, plan: Plan, machine: Machine, share: float) -> float:
    """Returns the seconds of an update on GPUs, if the mean answer is `share` of the limit."""
    if plan.gpus == 1:  # engine and learner take turns on it
        work = replace(work, settings=work.settings.changed({"schedule.max_staleness": 0}))
    cache = plan.kv_bytes or plan.capacity / 2  # servers that the user started have one of an unknown size
    return Speeds(work, machine.gpu, share).update(plan.learners, plan.engines, plan.tensor_parallel, cache)


def _cpu_seconds(work: Workload, plan: Plan, machine: Machine, share: float) -> float:
    """Returns the seconds of an update on the CPU, where engine and learner share the cores."""
    s = work.settings
    prompts = s.batch.prompts * (work.longest - work.answer_limit)
    tokens = prompts + work.answers * work.answer_limit * share
    flops = tokens * 2 * work.shape.active * (1 + Speeds(work, machine.gpu).passes)
    return flops / (min(machine.cores, _USEFUL_CORES) * _CORE_FLOPS[plan.bf16])
