"""Chooses the runner that suits a model and its device."""

from typing import Any

from nibble.trainer.inference.runners import PagedRunner, Runner
from nibble.trainer.models.decoder import compile_layers
from nibble.trainer.models.families import is_dense, is_recurrent, slow_path_reason
from nibble.trainer.placement.memory import MOST_RUNNING


def unpaged_reason(config: Any) -> str | None:
    """Returns why this model cannot use nibble's paged KV cache, or None if it can."""
    recurrent = "this model's recurrent layers keep a state that nibble's cache cannot hold"
    return slow_path_reason(config) or (recurrent if is_recurrent(config) else None)


def paged_runner(model: Any, blocks: int, longest: int, *, has_hooks: bool = False) -> Runner:
    """Returns a runner with a KV cache of `blocks` blocks, for sequences of at most `longest` tokens.

    On a GPU it compiles the model and records CUDA graphs, unless the model `has_hooks` that change from step to
    step, which neither could follow.
    """
    if model.device.type != "cuda":
        return PagedRunner(model, blocks)
    from nibble.trainer.inference.gpu_runner import GpuRunner

    runner = GpuRunner(model, blocks, MOST_RUNNING[True], longest)
    if not has_hooks:
        compile_layers(model)
        if is_dense(model):
            runner.capture()
    return runner
