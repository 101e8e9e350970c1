"""Triton kernels for the KV cache on a GPU: storing keys and values, and attending to them through block tables.

Attention is split along each sequence and then merged, as in Flash-Decoding, so that a few long sequences still fill
the GPU. No size that changes from step to step is an argument, so the kernels can be replayed in a CUDA graph.
Import this only where there is a GPU: torch's other builds come without Triton.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.trainer.models.attention import Layer

_PROGRAMS = 2048  # how many kernel instances attention aims to start: several for each multiprocessor
_FEWEST_SPLITS, _MOST_SPLITS = 4, 64
_SHORTEST_SPLIT = 256  # tokens; a shorter one costs more to start and to merge than to read
_TILE_BYTES = 16384  # the size of the keys that one turn of the inner loop reads
_WARPS, _STAGES = 4, 3
_NO_WINDOW = 2**30


def store(pool: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Writes keys and values [tokens, kv heads, dim] to their slots in one layer's pool.

    The pool is [2, blocks, kv heads, block, dim]. A slot is a block's number times its size, plus a place in it.
    """
    _, _, heads, block, dim = pool.shape
    strides = *keys.stride(), *values.stride()
    _store[len(keys), heads](
        pool[0], pool[1], slots, keys, values, *strides, block, dim, triton.next_power_of_2(dim), num_warps=1
    )


def attend(
    layer: Layer, queries: Tensor, pool: Tensor, tables: Tensor, seats: Tensor, prompts: Tensor, positions: Tensor
) -> Tensor:
    """Returns attention [sequences, heads, dim] for queries of that shape, whose own keys are in the pool already.

    `seats` gives each sequence's row in `tables`. That row lists the prompt's blocks and then the answer's, so an
    answer begins in a new block. `prompts` holds the prompts' lengths, and `positions` the queries' positions.
    """
    (count, heads, dim), (_, _, kv_heads, block, _) = queries.shape, pool.shape
    splits = min(max(triton.next_power_of_2(_PROGRAMS // (count * kv_heads)), _FEWEST_SPLITS), _MOST_SPLITS)
    parts = queries.new_empty(count, heads, splits, dim, dtype=torch.float32)
    masses = queries.new_empty(count, heads, splits, dtype=torch.float32)
    fan, wide = heads // kv_heads, max(16, triton.next_power_of_2(dim))  # a matrix product's sides are at least 16
    _attend[splits, kv_heads, count](
        *(queries, pool[0], pool[1], tables, seats, prompts, positions, parts, masses),
        *(*queries.stride(), tables.stride(0), layer.scale, layer.window or _NO_WINDOW, _SHORTEST_SPLIT),
        *(fan, max(16, triton.next_power_of_2(fan)), dim, wide, block),
        tile=min(128, max(16, _TILE_BYTES // (wide * pool.itemsize))),
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    attended = pool.new_empty(count, heads, dim)
    _merge[count, heads](parts, masses, layer.sinks, attended, splits, dim, wide, num_warps=1 if splits <= 8 else 4)
    return attended


@triton.jit
def _store(
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_row: int,
    key_head: int,
    key_item: int,
    value_row: int,
    value_head: int,
    value_item: int,
    block: tl.constexpr,
    dim: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    row, head, items = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, wide)
    slot, real = tl.load(slots + row), items < dim
    place = ((slot // block * tl.num_programs(1) + head) * block + slot % block) * dim + items
    tl.store(key_pool + place, tl.load(keys + row * key_row + head * key_head + items * key_item, real), real)
    tl.store(value_pool + place, tl.load(values + row * value_row + head * value_head + items * value_item, real), real)


@triton.jit
def _attend(
    queries: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    tables: tl.tensor,
    seats: tl.tensor,
    prompts: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    query_row: int,
    query_head: int,
    query_item: int,
    table_row: int,
    scale: float,
    window: int,
    shortest: int,
    fan: tl.constexpr,
    tall: tl.constexpr,
    dim: tl.constexpr,
    wide: tl.constexpr,
    block: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Computes attention over one split of one sequence, for the `fan` query heads that share one KV head.

    Writes the result and the log of its softmax's denominator. `tall` and `wide` are `fan` and `dim`, padded.
    """
    split, kv_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits, kv_heads = tl.num_programs(0), tl.num_programs(1)
    prompt, end = tl.load(prompts + row).to(tl.int32), tl.load(positions + row).to(tl.int32) + 1
    first = tl.maximum(end - window, 0)
    share = tl.cdiv(tl.maximum(tl.cdiv(end - first, splits), shortest), tile) * tile
    start = first + split * share
    stop = tl.minimum(start + share, end)

    members, items = tl.arange(0, tall), tl.arange(0, wide)
    heads, real = kv_head * fan + members, (members < fan)[:, None] & (items < dim)[None, :]
    results = (row * kv_heads * fan + heads) * splits + split
    if start >= stop:
        tl.store(masses + results, -float("inf"), members < fan)
        return

    asked = tl.load(queries + row * query_row + heads[:, None] * query_head + items[None, :] * query_item, real, 0.0)
    asked = asked.to(key_pool.dtype.element_ty)
    table, unused = tables + tl.load(seats + row) * table_row, tl.cdiv(prompt, block) * block - prompt
    peak, total = tl.full([tall], -float("inf"), tl.float32), tl.zeros([tall], tl.float32)
    attended = tl.zeros([tall, wide], tl.float32)
    for begin in range(start, stop, tile):
        tokens = begin + tl.arange(0, tile)
        seen, places = tokens < stop, tl.where(tokens < prompt, tokens, tokens + unused)
        blocks = tl.load(table + places // block, seen, 0).to(tl.int64)
        where = (((blocks * kv_heads + kv_head) * block + places % block) * dim)[:, None] + items[None, :]
        held = seen[:, None] & (items < dim)[None, :]
        scores = tl.dot(asked, tl.trans(tl.load(key_pool + where, held, 0.0)), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(value_pool + where, held, 0.0)
        attended = tl.dot(weights.to(values.dtype), values, attended * decay[:, None], input_precision="ieee")
        peak, total = higher, total * decay + tl.sum(weights, 1)
    tl.store(parts + results[:, None] * dim + items[None, :], attended / total[:, None], real)
    tl.store(masses + results, peak + tl.log(total), members < fan)


@triton.jit
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    sinks: tl.tensor,
    attended: tl.tensor,
    splits: tl.constexpr,
    dim: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    result, items = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, wide)
    own = result * splits + tl.arange(0, splits)
    mass = tl.load(masses + own)
    peak = tl.max(mass, 0)
    weights = tl.exp(mass - peak)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - peak)
    written = (mass != -float("inf"))[:, None] & (items < dim)[None, :]
    found = tl.load(parts + own[:, None] * dim + items[None, :], written, 0.0)
    tl.store(attended + result * dim + items, tl.sum(found * weights[:, None], 0) / total, items < dim)
