"""Splits the devices between generation and learning. It does no I/O, so it can plan for any hardware."""

import math
from collections.abc import Iterator
from dataclasses import replace

from nibble.config.defaults import uses_bf16
from nibble.config.machine import Machine
from nibble.config.settings import Settings
from nibble.config.shape import Shape
from nibble.trainer.placement import memory
from nibble.trainer.placement.engine_choice import Software, choose_engine, choose_transfer
from nibble.trainer.placement.memory import Parts, Workload, total
from nibble.trainer.placement.plan import Plan, gigabytes
from nibble.trainer.placement.speed import Speeds, expected_share

USUAL_PROMPT = {False: 64, True: 512}  # assumed tokens, by whether GPUs are used: no prompt is tokenised yet

_USABLE = 0.9  # the usable fraction of a GPU's memory; the rest is lost to fragmentation
_SLACK = 1.1  # among splits that are this near the fastest, the most engines win, since answers grow
_ROOMY_CACHE = 0.2  # with a KV cache below this fraction of a GPU, an engine runs too few answers at once
# A micro-batch's tokens, and whether its activations are recomputed: the fastest first, on the CPU and on GPUs.
_MICRO_BATCH_OPTIONS = {
    False: [(768, False), (384, False), (768, True)],
    True: [(8192, False), (4096, False), (3072, False), (8192, True), (2048, True)],
}
_PROCESSES = 1.1e9  # bytes on the CPU, for torch itself, the orchestrator, the graders and the monitor
_FRAGMENTATION = 1.1  # the CPU's heap is this many times what it holds
UNKNOWN_SHAPE = (
    "model: its config.json does not give hidden_size and num_hidden_layers, so the estimates of memory, time and disk "
    "space are too low; check yourself that the run has room"
)


def make_plan(shape: Shape, s: Settings, machine: Machine, software: Software, turns: bool = False) -> Plan | None:
    """Returns a plan that fits the machine's memory and keeps every setting that the user gave, or None.

    `turns` says whether rollouts have several turns, in which case they can reach `turns.max_tokens`.
    """
    cuda, bf16 = s.gpus > 0, uses_bf16(s, machine)
    prompt = min(USUAL_PROMPT[cuda], s.sampling.max_prompt_tokens)
    work = Workload(shape, s, s.turns.max_tokens if turns else prompt + s.sampling.max_new_tokens, cuda, bf16)
    engine, warning = choose_engine(s, software)
    start = Plan(
        gpus=s.gpus,
        engine=engine,
        engines=len(s.placement.servers or ()) or s.placement.engines or 1,
        tensor_parallel=1,
        learners=s.placement.learners or 1,
        shards=s.placement.learners or 1,
        transfer=choose_transfer(s, engine, software),
        bf16=bf16,
        micro_tokens=0,
        recompute=False,
        kv_bytes=0,
        learner_memory={},
        engine_memory={},
        peak_bytes=0,
        capacity=machine.gpu.memory if cuda else machine.memory,
        warnings=((warning,) if warning else ()) + (() if shape.known else (UNKNOWN_SHAPE,)),
        longest=work.longest,
    )
    if not cuda:
        return next((plan for plan in _on_cpu(work, start) if plan.peak_bytes <= plan.capacity), None)
    if s.placement.servers:
        return _with_learners(work, start, machine, s.gpus) if s.placement.learners in (None, s.gpus) else None
    return _on_one_gpu(work, start) if s.gpus == 1 else _on_gpus(work, start, machine)


def _micro_batch_options(work: Workload) -> list[tuple[int, bool]]:
    given = work.settings.batch.micro_tokens
    return [(given, False), (given, True)] if given else _MICRO_BATCH_OPTIONS[work.cuda]


def _asked_cache(work: Workload, tensor_parallel: int = 1) -> float | None:
    asked = work.settings.cache.gigabytes
    return None if asked is None else asked * 1e9 / tensor_parallel


def cpu_cache_bytes(work: Workload, plan: Plan) -> float:
    """Returns the most that each engine's KV cache may take on the CPU."""
    return _asked_cache(work) or max(plan.capacity / 8 / plan.engines, 1.1 * work.cache_bytes(work.longest))


def _on_cpu(work: Workload, plan: Plan) -> Iterator[Plan]:
    s, budget = work.settings, cpu_cache_bytes(work, plan)
    # The torch engine's cache is resident only once used, and a group's prompt stands in it once.
    prompt = work.longest - work.answer_limit
    each = work.longest - prompt * (1 - 1 / s.batch.answers_per_prompt)
    used = work.cache_bytes(min(work.in_flight / plan.engines, work.most_running) * each)
    engine = memory.engine(work, plan.engine, 1) | {"KV cache": budget if plan.engine == "vllm" else min(budget, used)}
    if s.placement.servers:
        engine = {}
    for micro_tokens, recompute in _micro_batch_options(work):
        learner = memory.learner(work, plan.shards, micro_tokens, recompute)
        if s.placement.cluster:
            held = max(total(learner), total(engine))
        else:
            buffer = work.weight_bytes if plan.transfer == "memory" and not plan.learns_in_place(s.lora.rank) else 0
            held = plan.learners * total(learner) + plan.engines * total(engine) + buffer
        yield replace(
            plan,
            micro_tokens=micro_tokens,
            recompute=recompute,
            kv_bytes=budget,
            learner_memory=learner,
            engine_memory=engine,
            peak_bytes=_FRAGMENTATION * held + _PROCESSES,
            reasons=("On the CPU, engine and learner share the cores, and whichever works alone takes them all.",),
        )


def _on_one_gpu(work: Workload, plan: Plan) -> Plan | None:
    if plan.engines > 1 or plan.learners > 1:
        return None
    engine, asked = memory.engine(work, plan.engine, 1), _asked_cache(work)
    copies = {"weights on their way": work.weight_bytes} if plan.transfer == "ipc" else {}
    room = _USABLE * plan.capacity - total(engine) - total(copies)
    left = {each: room - total(memory.learner(work, 1, *each)) for each in _micro_batch_options(work)}
    least, most = work.cache_bytes(work.longest), work.cache_bytes(work.in_flight * work.longest)
    if max(left.values()) < (asked or least):
        return None
    # The fastest option that leaves a roomy cache. Where none does, the fastest that leaves nearly the most.
    wanted = asked or max(least, min(most, _ROOMY_CACHE * plan.capacity, max(left.values()) / _SLACK))
    (micro_tokens, recompute), free = next(each for each in left.items() if each[1] >= wanted)
    cache = asked or min(free, most)
    held = memory.held_tokens(work, micro_tokens, recompute, free - cache)
    learner = memory.learner(work, 1, micro_tokens, recompute, held) | copies
    return replace(
        plan,
        micro_tokens=micro_tokens,
        recompute=recompute,
        held_tokens=held,
        kv_bytes=cache,
        learner_memory=learner,
        engine_memory=engine | {"KV cache": cache},
        peak_bytes=total(learner) + total(engine) + cache,
        reasons=("Engine and learner share the GPU, and the KV cache takes what they leave.",),
    )


def _on_gpus(work: Workload, plan: Plan, machine: Machine) -> Plan | None:
    speeds = Speeds(work, machine.gpu, expected_share(work.settings))

    def seconds(each: Plan) -> float:
        return speeds.update(each.learners, each.engines, each.tensor_parallel, each.kv_bytes)

    for tp, engine in engine_layouts(work, plan, machine):
        laid = replace(plan, tensor_parallel=tp, engine_memory=engine, kv_bytes=engine["KV cache"])
        fitting = [
            replace(found, engines=(plan.gpus - learners) // tp)
            for learners in _learner_counts(work.settings, tp, machine.gpus_per_node)
            if (found := _with_learners(work, laid, machine, learners))
        ]
        if fitting:
            limit = _SLACK * min(map(seconds, fitting))
            best = next(each for each in fitting if seconds(each) <= limit)
            return _with_reasons(best, work, seconds(best))
    return None


def engine_layouts(work: Workload, plan: Plan, machine: Machine) -> list[tuple[int, Parts]]:
    """Returns each (tensor parallel size, memory on each GPU) at which an engine fits.

    Those that leave plenty of room for the KV cache come first, and then those with fewer GPUs.
    """
    asked, layouts = work.settings.placement.tensor_parallel, []
    for tp in (asked,) if asked else (1, 2, 4, 8) if plan.engine == "vllm" else (1,):
        parts = memory.engine(work, plan.engine, tp)
        left = _USABLE * plan.capacity - total(parts)
        cache = _asked_cache(work, tp) or left
        possible = work.shape.heads % tp == 0 and tp <= machine.gpus_per_node
        if possible and work.cache_bytes(work.longest, tp) <= cache <= left:
            layouts.append((left < _ROOMY_CACHE * plan.capacity, tp, parts | {"KV cache": cache}))
    return [(tp, parts) for _, tp, parts in sorted(layouts, key=lambda layout: layout[:2])]


def _learner_counts(s: Settings, tp: int, per_node: int) -> list[int]:
    learners, engines = s.placement.learners, s.placement.engines
    counts = [
        count
        for count in range(1, s.gpus - tp + 1)
        if (s.gpus - count) % tp == 0 and learners in (None, count) and engines in (None, (s.gpus - count) // tp)
    ]
    whole_nodes = [count for count in counts if count % per_node == 0]
    return whole_nodes if whole_nodes and s.gpus >= 8 * per_node else counts


def _with_learners(work: Workload, plan: Plan, machine: Machine, learners: int) -> Plan | None:
    """Returns `plan` with this many learners and the fastest micro-batches that fit, or None if none fits.

    Weights are gathered for every micro-batch, so they are sharded over one node, or as few more GPUs as they need.
    """
    divisors = {d for n in range(1, math.isqrt(learners) + 1) if learners % n == 0 for d in (n, learners // n)}
    for micro_tokens, recompute in _micro_batch_options(work):
        for shards in sorted(d for d in divisors if d >= min(learners, machine.gpus_per_node)):
            spare = _USABLE * plan.capacity - total(memory.learner(work, shards, micro_tokens, recompute))
            if spare >= 0:
                held = memory.held_tokens(work, micro_tokens, recompute, spare)
                parts = memory.learner(work, shards, micro_tokens, recompute, held)
                return replace(
                    plan,
                    learners=learners,
                    shards=shards,
                    micro_tokens=micro_tokens,
                    recompute=recompute,
                    held_tokens=held,
                    learner_memory=parts,
                    peak_bytes=max(total(parts), total(plan.engine_memory)),
                )
    return None


def _with_reasons(plan: Plan, work: Workload, seconds: float) -> Plan:
    s, warnings = work.settings, list(plan.warnings)
    held = plan.kv_bytes / work.cache_bytes(work.longest, plan.tensor_parallel)
    reasons = [
        f"Of the splits that fit and are near the fastest, this has the most engines. A rough model gives "
        f"about {seconds:,.0f} s an update, with "
        f"{work.answers:,} answers that average {expected_share(s) * work.answer_limit:,.0f} tokens.",
        f"Each engine's KV cache holds {held:,.0f} answers of full length, and more of shorter ones.",
    ]
    if plan.tensor_parallel > 1 and not s.placement.tensor_parallel:
        reasons.append(
            f"The weights take {gigabytes(work.weight_bytes)}, so on fewer than {plan.tensor_parallel} GPUs an "
            "engine would have little room for its cache."
        )
    if plan.learners > plan.shards:
        reasons.append(
            f"One copy of the learner fits on {plan.shards} GPUs, so there are {plan.learners // plan.shards}."
        )
    if work.longest > plan.micro_tokens and not plan.recompute:
        reasons.append("An answer that is longer than a micro-batch is trained with activation checkpointing.")
    groups = work.in_flight // s.batch.answers_per_prompt
    if plan.engines > groups or plan.learners > work.answers / s.batch.minibatches:
        warnings.append(f"batch.prompts is {s.batch.prompts}, too few to keep {plan.gpus:,} GPUs busy; raise it")
    return replace(plan, reasons=tuple(reasons), warnings=tuple(warnings))
