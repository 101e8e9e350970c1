"""The time that an update's matrix products take by themselves, which no trainer of this model can beat."""

import time
from collections.abc import Callable

import torch
from transformers import AutoConfig

from benchmarks import workload as w

_LEARNER_ROWS = 1136  # two groups: larger products are no faster a row


def seconds_an_update(dtype: torch.dtype) -> float:
    """Each shape is timed on all cores, by the faster of torch's two kernels, and counted as often as it occurs."""
    config = AutoConfig.from_pretrained(w.MODEL)
    width, inner = config.hidden_size, config.intermediate_size
    keys = width // config.num_attention_heads * config.num_key_value_heads
    answers, prompts = w.PROMPTS * w.ANSWERS, w.PROMPTS * w.PROMPT_TOKENS
    layer = [(width, width), (width, keys), (width, inner)] * 2 + [(inner, width)]
    total = 0.0
    for inputs, outputs, count, rows in [
        *((*shape, config.num_hidden_layers, prompts + w.TOKENS_AN_UPDATE) for shape in layer),
        (width, config.vocab_size, 1, w.TOKENS_AN_UPDATE),
    ]:
        forward = _product(_LEARNER_ROWS, inputs, outputs, dtype) / _LEARNER_ROWS
        backward = _product(_LEARNER_ROWS, outputs, inputs, dtype) + _product(outputs, _LEARNER_ROWS, inputs, dtype)
        learning = rows * (forward + backward / _LEARNER_ROWS)
        decoding = w.NEW_TOKENS * _product(answers, inputs, outputs, dtype)
        total += count * (learning + decoding + (rows - w.TOKENS_AN_UPDATE) * forward)
    return total


def _product(rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> float:
    x, weight = torch.randn(rows, inputs, dtype=dtype), torch.randn(outputs, inputs, dtype=dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return min(
        _median(lambda: x @ weight.T),
        _median(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")),
    )


def _median(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return sorted(times)[1]
