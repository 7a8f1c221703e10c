"""Paged attention in Triton: one kernel for prompts, chunks and decodes.

The cache is [block, slot, kv_head, head_size], as in the reference. A program takes a tile of
queries (a few neighbouring tokens of one sequence, with the query heads of one KV head) and
walks along the sequence's keys, KEYS at a time, looking each up in the block table.

It never holds all the scores. The online softmax keeps, for each row, the best score so far, and
the sum and output relative to that; when a better score turns up, both are scaled down.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minipaged_kernels.gpu.interpreter import dot_dtype, steps
from minipaged_kernels.interface import Batch, KVCache

MOST_SPLITS = 32
SHORTEST_DOT = 16  # the fewest terms that `tl.dot` will sum
SHORTEST_SPLIT = 256  # keys; a multiple of every KEYS


class Tile(NamedTuple):
    rows: int  # of queries
    keys: int
    stages: int  # how far loading runs ahead of arithmetic; 1 for not at all


Build = tuple[int, int, int, bool, Tile]  # heads, KV heads, head size, decodes only, and the tile


def paged_attention(
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    window: int | None,
    programs: int,
    tensor_cores: bool,
    too_large: set[Build],
) -> Tensor:
    """`programs` is how many it takes to keep the whole GPU busy.

    Only the compiler knows how much shared memory a tile takes, and Triton refuses to launch one
    that the GPU cannot hold. So tiles are tried in turn, and `too_large` remembers the refusals.
    """
    tokens, heads, head_size = queries.shape
    kv_heads, decode = cache.keys.shape[2], tokens == len(batch.block_tables)
    is_float32 = queries.dtype == torch.float32 or not tensor_cores
    for tile in list_tiles(heads // kv_heads, head_size, decode, is_float32):
        build = heads, kv_heads, head_size, decode, tile
        if build not in too_large:
            try:
                return _launch(queries, cache, batch, scale, window, programs, tensor_cores, tile)
            except triton.OutOfResources:
                too_large.add(build)
    raise ValueError(f"This GPU has too little shared memory for a head size of {head_size}.")


def list_tiles(group: int, head_size: int, decode: bool, is_float32: bool) -> Iterator[Tile]:
    """The largest tile that suits the registers, and then ever smaller ones."""
    is_bulky = is_float32 or head_size > 128
    rows = max(16 if decode or is_bulky else 64, triton.next_power_of_2(group))
    keys = 32 if is_bulky or rows * _padded(head_size) > 64 * 64 else 64
    while keys >= SHORTEST_DOT:
        yield Tile(rows, keys, stages=3)
        keys //= 2
    while rows >= 1:
        yield Tile(rows, SHORTEST_DOT, stages=1)
        rows //= 2


def _padded(head_size: int) -> int:
    return max(SHORTEST_DOT, triton.next_power_of_2(head_size))


def _launch(
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    scale: float,
    window: int | None,
    programs: int,
    tensor_cores: bool,
    tile: Tile,
) -> Tensor:
    tokens, heads, head_size = queries.shape
    _, block_size, kv_heads, _ = cache.keys.shape
    sequences, table_width = batch.block_tables.shape
    padded_head, decode = _padded(head_size), tokens == sequences
    product_dtype = queries.dtype if tensor_cores else torch.float32

    # If a KV head has more query heads than the tile has rows, they form several equal groups.
    group = min(heads // kv_heads, tile.rows)
    while heads // kv_heads % group:
        group -= 1
    groups = heads // group
    tile_tokens = 1 if decode else tile.rows // group
    tiles = sequences if decode else tokens // tile_tokens + sequences
    # A few decodes leave most of the GPU idle, so several programs share each long context.
    # The count depends on shapes alone, never on lengths: a CUDA graph replays it unchanged.
    longest = min(table_width * block_size, window or math.inf)
    splits = min(programs // (tiles * groups), int(longest) // SHORTEST_SPLIT, MOST_SPLITS)
    splits = max(splits, 1) if decode else 1
    # Left to itself, the assembler aims for 64 registers on a T4, and spills.
    launch_options = {"num_warps": 4} if tensor_cores else {"num_warps": 8, "maxnreg": 128}

    out = parts = log_sums = torch.empty_like(queries)
    if splits > 1:
        parts = queries.new_empty((tokens, heads, splits, head_size), dtype=torch.float32)
        log_sums = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
    attend[(tiles * groups, splits)](
        queries, cache.keys, cache.values, parts, log_sums,
        batch.block_tables, batch.query_starts, batch.context_lens,
        sequences, batch.block_tables.stride(0), scale * math.log2(math.e), window or 2**30,
        KV_HEADS=kv_heads, GROUPS=groups, GROUP=group, HEAD_SIZE=head_size, BLOCK_SIZE=block_size,
        ROWS=tile.rows, TILE_TOKENS=tile_tokens, KEYS=tile.keys, DIMS=padded_head,
        DECODE=decode, MIN_SPAN=SHORTEST_SPLIT if splits > 1 else 0, DOT=dot_dtype(product_dtype),
        num_stages=tile.stages, **launch_options,
    )  # fmt: skip
    if splits > 1:
        merge[(tokens * heads,)](
            parts, log_sums, out, splits, HEAD_SIZE=head_size, DIMS=padded_head, SPLITS=MOST_SPLITS
        )
    return out.view(tokens, -1)


# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["sequences", "table_stride", "window"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,  # [tokens, heads, splits, head_size]
    log_sums: tl.tensor,  # [tokens, heads, splits]; written only if split
    block_tables: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    sequences: int,
    table_stride: int,
    scale: float,  # times log2(e), as the hardware's exponential is base 2
    window: int,
    KV_HEADS: tl.constexpr,
    GROUPS: tl.constexpr,  # of query heads; usually one for each KV head
    GROUP: tl.constexpr,  # query heads in each
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,  # of the tile: TILE_TOKENS * GROUP, padded
    TILE_TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,  # HEAD_SIZE, padded
    DECODE: tl.constexpr,  # every sequence has one query
    MIN_SPAN: tl.constexpr,  # the fewest keys in a split; 0 if there are no splits
    DOT: tl.constexpr,
) -> None:
    # 1. Which queries are ours?
    tile, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    kv_head = group // (GROUPS // KV_HEADS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    if DECODE:
        sequence, first = tile, tile
    else:
        sequence, first = find_tile(query_starts, sequences, tile, TILE_TOKENS)
    end = tl.load(query_starts + sequence + 1).to(tl.int32)
    if first >= end:
        return
    length = tl.load(context_lens + sequence).to(tl.int32)
    first_position = length - (end - first)

    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)
    token, position = first + row // GROUP, first_position + row // GROUP
    head = (token.to(tl.int64) * GROUPS + group) * GROUP + row % GROUP
    is_row = (row < TILE_TOKENS * GROUP) & (token < end)
    is_query = is_row[:, None] & (dim < HEAD_SIZE)[None, :]
    q = tl.load(queries + head[:, None] * HEAD_SIZE + dim[None, :], is_query, 0.0).to(DOT)

    # 2. Which keys can they see?
    start = tl.maximum(first_position + 1 - window, 0)
    stop = tl.minimum(first_position + TILE_TOKENS, length)
    if MIN_SPAN:
        span = tl.maximum(tl.cdiv(stop - start, splits * KEYS) * KEYS, MIN_SPAN)
        start += split * span
        stop = tl.minimum(stop, start + span)

    # 3. Walk along them.
    table = block_tables + sequence.to(tl.int64) * table_stride
    best = tl.full([ROWS], -1e30, tl.float32)  # finite, since -inf minus -inf is NaN
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, DIMS], tl.float32)
    for first_key in steps(start, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)
        block = tl.load(table + key // BLOCK_SIZE, key < stop, 0)  # int64: pools pass 2**31
        slot = block * BLOCK_SIZE + key % BLOCK_SIZE
        where = ((slot * KV_HEADS + kv_head) * HEAD_SIZE)[:, None] + dim[None, :]
        # Mask the loads, not just the scores: an unused slot may hold NaN, and 0 * NaN is NaN.
        is_stored = (key < stop)[:, None] & (dim < HEAD_SIZE)[None, :]
        k = tl.load(keys + where, is_stored, 0.0).to(DOT)  # [KEYS, DIMS]

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale  # "ieee": never TF32
        distance = position[:, None] - key[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        shrink = tl.exp2(best - new_best)
        weights = tl.exp2(scores - new_best[:, None])
        total = total * shrink + tl.sum(weights, 1)
        v = tl.load(values + where, is_stored, 0.0).to(DOT)  # late, to reuse k's shared memory
        mixed = tl.dot(weights.to(DOT), v, mixed * shrink[:, None], input_precision="ieee")
        best = new_best

    # 4. Write the result. A row that saw no key (an empty split, a graph's spare row) gives 0.
    total = tl.where(total == 0, 1.0, total)
    part = head * splits + split
    tl.store(out + part[:, None] * HEAD_SIZE + dim[None, :], mixed / total[:, None], is_query)
    if MIN_SPAN:
        tl.store(log_sums + part, best + tl.log2(total), is_row)


@triton.jit
def find_tile(
    query_starts: tl.tensor, sequences: int, tile: int, TILE_TOKENS: tl.constexpr
) -> tuple[int, int]:
    """The sequence that a tile belongs to, and the tile's first token in the batch.

    Sequence s gets the tiles from `query_starts[s] // TILE_TOKENS + s` on. That leaves it enough
    (at most one too many), and needs no list of tiles: bisection finds s.
    """
    low, high = tile * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        starts_later = tl.load(query_starts + middle) // TILE_TOKENS + middle > tile
        low, high = tl.where(starts_later, low, middle), tl.where(starts_later, middle, high)
    start = tl.load(query_starts + low).to(tl.int32)
    return low, start + (tile - (start // TILE_TOKENS + low)) * TILE_TOKENS


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: int,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One head's output is the mean of its splits' outputs, weighted by their softmax sums."""
    head = tl.program_id(0).to(tl.int64)
    split, dim = tl.arange(0, SPLITS), tl.arange(0, DIMS)
    part = head * splits + split
    log_sum = tl.load(log_sums + part, split < splits, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    is_part = (split < splits)[:, None] & (dim < HEAD_SIZE)[None, :]
    outputs = tl.load(parts + part[:, None] * HEAD_SIZE + dim[None, :], is_part, 0.0)
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * HEAD_SIZE + dim, merged, dim < HEAD_SIZE)
