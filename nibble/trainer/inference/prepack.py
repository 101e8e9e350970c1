"""Speeds up decoding on the CPU by keeping the model's weight matrices in oneDNN's own memory layout.

A plain matrix product converts the weight on every call. With the few rows of a decoding step, that conversion costs as
much as the product.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

_USUAL_ROWS = 64  # a hint for the layout; any number of rows works


class PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, weight_name: str) -> None:
        super().__init__()
        self.bias = linear.bias
        self._weight_name = weight_name
        self.load({weight_name: linear.weight.detach()})

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weights[self._weight_name], _USUAL_ROWS)

    def forward(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, "none", [], "")
        return product


def prepack(model: Any) -> list[PrepackedLinear]:
    """Replaces the model's linear layers with prepacked ones, and returns those: none if oneDNN cannot run them."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return []
    if model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return []
    names = {id(parameter): name for name, parameter in model.named_parameters()}  # a tied head has the embedding's
    prepacked = []
    for path in [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]:
        linear = model.get_submodule(path)
        prepacked.append(PrepackedLinear(linear, names[id(linear.weight)]))
        model.set_submodule(path, prepacked[-1])
    return prepacked
