"""Triton kernels over rows of logits. They read bf16, compute in fp32, and write no copy of a row.

Import this only where there is a GPU: torch's other builds come without Triton.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE, _WARPS = 4096, 8


def log_normalizers(logits: Tensor, temperature: float) -> Tensor:
    """Returns each row's log of the sum of exp(logit / temperature), from logits [rows, vocabulary]."""
    normalizers = logits.new_empty(len(logits), dtype=torch.float32)
    _normalize[(len(logits),)](
        logits, normalizers, logits.stride(0), logits.shape[1], 1 / temperature, _TILE, num_warps=_WARPS
    )
    return normalizers


def write_gradient(logits: Tensor, normalizers: Tensor, targets: Tensor, grad: Tensor, temperature: float) -> None:
    """Overwrites logits [rows, vocabulary] with the gradient of each target's log-probability, times `grad` [rows]."""
    grid = len(logits), triton.cdiv(logits.shape[1], _TILE)
    _gradient[grid](
        logits, normalizers, targets, grad, logits.stride(0), logits.shape[1], 1 / temperature, _TILE, num_warps=_WARPS
    )


def draw(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """Samples a token from each row of logits [rows, vocabulary], given a uniform random number [rows] for each.

    Returns the tokens and their log-probabilities, as one fp64 tensor [2, rows].
    """
    rows, size = logits.shape
    tiles = triton.cdiv(size, _TILE)
    masses, drawn = logits.new_empty(rows, tiles, dtype=torch.float32), logits.new_empty(2, rows, dtype=torch.float64)
    common = logits.stride(0), size, 1 / temperature, _TILE
    _tile_masses[rows, tiles](logits, masses, *common, num_warps=4)
    _draw[(rows,)](logits, masses, uniforms, drawn, *common, triton.next_power_of_2(tiles), num_warps=_WARPS)
    return drawn


@triton.jit
def _scaled(row: tl.tensor, ids: tl.tensor, size: int, inverse_temperature: float) -> tl.tensor:
    return tl.load(row + ids, ids < size, other=-float("inf")).to(tl.float32) * inverse_temperature


@triton.jit
def _log_sum_exp(x: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(x, 0), -1e30)  # finite, so that a tile of impossible tokens gives no NaN
    return peak + tl.log(tl.sum(tl.exp(x - peak), 0))


@triton.jit
def _invert(weights: tl.tensor, places: tl.tensor, uniform: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the index at which the running sum of `weights` passes `uniform` times their total.

    Also returns how far into that weight the point lies, as a fraction. `places` holds the indices. Sums are rounded,
    so the index is the last one with any weight that starts at or before the point.
    """
    starts = tl.cumsum(weights, 0) - weights
    point = uniform * tl.sum(weights, 0)
    first = tl.min(tl.where(weights > 0, places, places.shape[0] - 1), 0)
    place = tl.max(tl.where((weights > 0) & (starts <= point), places, first), 0)
    return place, tl.sum(tl.where(places == place, (point - starts) / weights, 0.0), 0)


@triton.jit
def _normalize(
    logits: tl.tensor, normalizers: tl.tensor, stride: int, size: int, inverse_temperature: float, tile: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak, total = -1e30, 0.0
    for start in range(0, size, tile):
        x = _scaled(logits + row * stride, start + tl.arange(0, tile), size, inverse_temperature)
        higher = tl.maximum(peak, tl.max(x, 0))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 0)
    tl.store(normalizers + row, peak + tl.log(total))


@triton.jit
def _gradient(
    logits: tl.tensor,
    normalizers: tl.tensor,
    targets: tl.tensor,
    grad: tl.tensor,
    stride: int,
    size: int,
    inverse_temperature: float,
    tile: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    probabilities = tl.exp(_scaled(logits + row * stride, ids, size, inverse_temperature) - tl.load(normalizers + row))
    slope = (ids == tl.load(targets + row)).to(tl.float32) - probabilities
    tl.store(logits + row * stride + ids, slope * (tl.load(grad + row) * inverse_temperature), ids < size)


@triton.jit
def _tile_masses(
    logits: tl.tensor, masses: tl.tensor, stride: int, size: int, inverse_temperature: float, tile: tl.constexpr
) -> None:
    row, number = tl.program_id(0).to(tl.int64), tl.program_id(1)
    x = _scaled(logits + row * stride, number * tile + tl.arange(0, tile), size, inverse_temperature)
    tl.store(masses + row * tl.num_programs(1) + number, _log_sum_exp(x))


@triton.jit
def _draw(
    logits: tl.tensor,
    masses: tl.tensor,
    uniforms: tl.tensor,
    drawn: tl.tensor,
    stride: int,
    size: int,
    inverse_temperature: float,
    tile: tl.constexpr,
    most_tiles: tl.constexpr,
) -> None:
    """Samples one row's token: first a tile by its probability, then a token in that tile."""
    row, tiles, numbers = tl.program_id(0).to(tl.int64), tl.cdiv(size, tile), tl.arange(0, most_tiles)
    mass = tl.load(masses + row * tiles + numbers, numbers < tiles, other=-float("inf"))
    normalizer = _log_sum_exp(mass)
    number, rest = _invert(tl.exp(mass - normalizer), numbers, tl.load(uniforms + row))
    places = tl.arange(0, tile)
    logprobs = _scaled(logits + row * stride, number * tile + places, size, inverse_temperature) - normalizer
    place, _ = _invert(tl.exp(logprobs), places, rest)
    tl.store(drawn + row, number * tile + place)
    tl.store(drawn + tl.num_programs(0) + row, tl.sum(tl.where(places == place, logprobs, 0.0), 0))
