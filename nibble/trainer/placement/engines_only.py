"""Places the engines of an evaluation. It has no learner, so they get every device and all the memory."""

from dataclasses import replace

from nibble.config.defaults import uses_bf16
from nibble.config.environments import Problems
from nibble.config.machine import Machine
from nibble.config.models import Model
from nibble.config.settings import Settings
from nibble.trainer.placement import memory
from nibble.trainer.placement.engine_choice import Software, choose_engine, placement_clashes
from nibble.trainer.placement.memory import Workload, total
from nibble.trainer.placement.plan import Plan, gigabytes
from nibble.trainer.placement.planner import UNKNOWN_SHAPE, USUAL_PROMPT, cpu_cache_bytes, engine_layouts


def place_engines(
    s: Settings, model: Model | None, machine: Machine, software: Software, turns: bool, problems: Problems
) -> tuple[Settings, Plan | None]:
    """Returns the settings with the engines' number and kind filled in, and a plan with no learner.

    `turns` says whether rollouts have several turns. If there is no plan, it returns None, and `problems` says why.
    """
    if model and model.adapter:  # only the torch engine merges an adapter as it loads
        if s.placement.engine == "vllm" or s.placement.vllm or s.placement.vllm_args:
            fix = "merge it with `nibble export`, or use the torch engine"
            problems.setdefault("placement.engine", f"vLLM would evaluate the model without its adapter; {fix}")
        s = s.changed({"placement.engine": "torch"})
    for field, problem in placement_clashes(s, software):
        problems.setdefault(field, problem)
    if model is None or any(field == "gpus" or field.startswith("placement.") for field in problems):
        return s, None
    cuda = s.gpus > 0
    longest = min(USUAL_PROMPT[cuda], s.sampling.max_prompt_tokens) + s.sampling.max_new_tokens
    work = Workload(model.shape, s, s.turns.max_tokens if turns else longest, cuda, uses_bf16(s, machine))
    engine, warning = choose_engine(s, software)
    start = Plan(
        gpus=s.gpus,
        engine=engine,
        engines=s.placement.engines or 1,
        tensor_parallel=1,
        learners=0,
        shards=0,
        transfer="files",  # the engines read the model's own files
        bf16=work.bf16,
        micro_tokens=0,
        recompute=False,
        kv_bytes=0,
        learner_memory={},
        engine_memory={},
        peak_bytes=0,
        capacity=machine.gpu.memory if cuda else machine.memory,
        warnings=((warning,) if warning else ()) + (() if model.shape.known else (UNKNOWN_SHAPE,)),
        longest=work.longest,
    )
    if plan := _on_gpus(work, start, machine) if cuda else _on_cpu(work, start):
        chosen = {f"placement.{name}": getattr(plan, name) for name in ("engine", "engines", "tensor_parallel")}
        return s.changed(chosen), plan
    where = f"{s.gpus:,} GPU{'s' * (s.gpus > 1)} of" if cuda else "this machine's"
    given = [name for name in ("placement.engines", "placement.tensor_parallel", "cache.gigabytes") if s.value(name)]
    fix = f"leave out {' and '.join(given)}" if given else "use more GPUs, shorter answers or a smaller model"
    size = f"{model.shape.parameters / 1e9:.3g}B parameters"
    problems.setdefault(given[0] if given else "gpus", f"{size} do not fit {where} {gigabytes(start.capacity)}; {fix}")
    return s, None


def _on_cpu(work: Workload, plan: Plan) -> Plan | None:
    cache = cpu_cache_bytes(work, plan)
    parts = memory.engine(work, plan.engine, 1)
    if plan.engines * total(parts) > plan.capacity:
        return None
    parts |= {"KV cache": min(cache, work.cache_bytes(work.most_running * work.longest))}
    return replace(plan, kv_bytes=cache, engine_memory=parts, peak_bytes=plan.engines * total(parts))


def _on_gpus(work: Workload, plan: Plan, machine: Machine) -> Plan | None:
    for width, parts in engine_layouts(work, plan, machine):
        engines = work.settings.placement.engines or plan.gpus // width
        if 0 < engines * width <= plan.gpus:
            laid = replace(plan, engines=engines, tensor_parallel=width, engine_memory=parts)
            return replace(laid, kv_bytes=parts["KV cache"], peak_bytes=total(parts))
    return None
