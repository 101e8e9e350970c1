"""The fast path's forward pass: a transformers model's own layers, on tokens packed with no padding.

The engine and the learner both run it, each with its own attention.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# (layer, queries [tokens, heads, dim], keys and values [tokens, kv heads, dim]) -> [tokens, heads, dim]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_FAMILIES = ("llama", "qwen2", "qwen3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of the batch


def slow_path_reason(config: Any) -> str | None:
    """Why the fast path cannot run this model, or None when it can."""
    if config.model_type not in _FAMILIES:
        return f"the fast path covers {', '.join(_FAMILIES)}, and this model is {config.model_type}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "the fast path does not cover sliding-window attention"
    if (rope := config.rope_parameters["rope_type"]) not in _FIXED_ROPES:
        return f"the fast path does not cover {rope} rotary embeddings"
    return None


def attention_dtype(weight: Tensor) -> torch.dtype:
    """Qwen2's attention scores run into the thousands, where bf16 is off by tens.

    CUDA can multiply bf16 inputs into fp32 scores. The CPU cannot, so it attends in fp32.
    """
    return weight.dtype if weight.is_cuda else torch.float32


def hidden_states(
    model: Any, tokens: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None, recompute: bool = False
) -> Tensor:
    """[rows, width] for the head, from tokens and positions [tokens]. `recompute` saves only each layer's input."""
    body = model.model
    embedded = body.embed_tokens(tokens)
    dtype, residual = embedded.dtype, embedded.float()
    cos, sin = (part[0, :, None] for part in body.rotary_emb(residual, positions[None]))
    half = sin.shape[-1] // 2
    sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
    rotary = cos, sin
    for index, layer in enumerate(body.layers):
        run = getattr(layer, "packed", None) or partial(packed_layer, layer)  # a sharded layer has its own
        residual = run(recompute, index, residual, rotary, attend, dtype)
    return _norm(body.norm, residual if rows is None else residual[rows], dtype)


def packed_layer(layer: Any, recompute: bool, *arguments: Any) -> Tensor:
    result: Tensor = (
        checkpoint(_layer, layer, *arguments, use_reentrant=False) if recompute else _layer(layer, *arguments)
    )
    return result


def _layer(
    layer: Any, index: int, residual: Tensor, rotary: tuple[Tensor, Tensor], attend: Attend, dtype: torch.dtype
) -> Tensor:
    block, mlp = layer.self_attn, layer.mlp
    x = _norm(layer.input_layernorm, residual, dtype)
    shape, inner = (len(x), -1, block.head_dim), attention_dtype(x)
    queries, keys = block.q_proj(x).view(shape).float(), block.k_proj(x).view(shape).float()
    if hasattr(block, "q_norm"):
        queries, keys = _norm(block.q_norm, queries, torch.float32), _norm(block.k_norm, keys, torch.float32)
    queries, keys = _rotate(queries, *rotary).to(inner), _rotate(keys, *rotary).to(inner)
    attended = attend(index, queries, keys, block.v_proj(x).view(shape).to(inner))
    residual = residual.add(block.o_proj(attended.to(dtype).reshape(len(x), -1)))
    x = _norm(layer.post_attention_layernorm, residual, dtype)
    return residual.add(mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)))


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), signed_sin)


def _norm(module: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    normed: Tensor = _RmsNorm.apply(x, module.weight, module.variance_epsilon, dtype)  # type: ignore[no-untyped-call]
    return normed


class _RmsNorm(torch.autograd.Function):
    """RMSNorm of an fp32 input. Autograd's own would save two more copies of it, and pass over it twice as often."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        normed: Tensor = (x * scale).mul_(weight.float()).to(dtype)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        unit, gain, grad = x * scale, weight.float(), grad.float()
        product = (grad * unit).flatten(0, -2)
        along = (product @ gain).view_as(scale) / x.shape[-1]
        grad_x = (grad * gain).addcmul_(unit, along, value=-1).mul_(scale)
        return grad_x, product.sum(0).to(weight.dtype), None, None
