"""Mends three ways in which vLLM 0.32 acknowledges new weights and then computes with others.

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
        """On the CPU, vLLM multiplies by a packed copy of each matrix, and a reload packs only the layers that it
        loads. A head that is tied to the embeddings is never loaded, so it would go on with the old weights.
        """
        for layer in self.get_model().modules():
            if type(layer).__name__ == "ParallelLMHead":
                layer.quant_method.process_weights_after_loading(layer)


def _pack_experts_again(method: Any, layer: Any, w13: Tensor, w2: Tensor) -> None:
    """The CPU's kernel reads experts in a packed layout, into which vLLM puts only the first weights."""
    reloading = method.moe_kernel is not None
    _setup_kernel(method, layer, w13, w2)
    if reloading and w13.device.type == "cpu":
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _through_loaders(model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """A reload puts parameters on the meta device, and notices only what goes through their weight loaders.

    vLLM's gpt-oss copies straight into its sinks, and into its experts unless they come one at a time.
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
