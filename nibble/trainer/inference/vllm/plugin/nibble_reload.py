"""Patches three cases in which vLLM 0.32 accepts new weights but goes on computing with old ones.

It runs inside vLLM's workers, where nibble may not be installed. They import it before they build the model.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.models.gpt_oss import GptOssModel

Weights = Iterable[tuple[str, Tensor]]

_setup_kernel, _load_gpt_oss = UnquantizedFusedMoEMethod._setup_kernel, GptOssModel.load_weights


class Extension:
    def pack_head(self: Any) -> None:
        """Rebuilds the packed copy of the output head, which vLLM computes with on the CPU.

        A reload repacks only the layers that it loads, and it never loads a head that is tied to the embeddings.
        """
        for layer in self.get_model().modules():
            if type(layer).__name__ == "ParallelLMHead":
                layer.quant_method.process_weights_after_loading(layer)


def _pack_experts_again(method: Any, layer: Any, w13: Tensor, w2: Tensor) -> None:
    """Sets up an expert layer's kernel, and on the CPU repacks the experts, which vLLM does only at first load."""
    reloading = method.moe_kernel is not None
    _setup_kernel(method, layer, w13, w2)
    if reloading and w13.device.type == "cpu":
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _through_loaders(model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Yields gpt-oss's weights in a form that goes through vLLM's weight loaders, since a reload sees no others.

    vLLM's gpt-oss copies straight into its attention sinks, and into its experts unless they come one at a time.
    """
    for name, weight in weights:
        layer, experts, kind = name.partition(".mlp.experts.")
        if experts:
            yield from ((f"{layer}{experts}{number}.{kind}", expert) for number, expert in enumerate(weight))
        elif name.endswith(".sinks") and (sinks := model.get_parameter(name)).is_meta:
            sinks.weight_loader(sinks, weight.split(len(sinks))[get_tensor_model_parallel_rank()])
        else:
            yield name, weight


UnquantizedFusedMoEMethod._setup_kernel = _pack_experts_again
GptOssModel.load_weights = lambda model, weights: _load_gpt_oss(model, _through_loaders(model, weights))
