"""Paged attention that reads each block in place.

    keys    [block, kv_head, head_size, slot]   a vector is one dimension of WIDTH tokens
    values  [block, kv_head, slot, head_size]   a vector is WIDTH dimensions of one token

With these layouts `queries @ keys` and `weights @ values` are both the register tile, applied one
block at a time. A task is a few neighbouring tokens of one sequence with all the query heads of
one KV head: its rows share every load of K and V.

When the block size or head size is no multiple of WIDTH, a vector runs on into whatever lies next
in the pool. Lanes never mix, and those lanes are overwritten or dropped.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import scratch
from minipaged_kernels.cpu.jit import helper, inline, kernel
from minipaged_kernels.cpu.lanes import exp, largest, sum_lanes
from minipaged_kernels.cpu.tile import Matrix, halves, matrix, multiply, shifted
from minipaged_kernels.cpu.vector import WIDTH, Pair, Pointer, address, load, splat, store

ROWS_PER_TASK = 24

_ZEROS = np.zeros(WIDTH, np.float32)


class Pages(NamedTuple):
    """The keys, or the values, of one sequence and one KV head."""

    pool: Pointer  # that head in physical block 0
    table: Pointer
    block_stride: int
    block_size: int
    head_size: int


@kernel()
def paged_attention(
    queries: np.ndarray,  # [tokens, heads, head_size]
    keys: np.ndarray,
    values: np.ndarray,
    block_tables: np.ndarray,
    query_starts: np.ndarray,
    context_lens: np.ndarray,
    scale: float,
    window: int,
    threads: int,
    out: np.ndarray,  # as queries
) -> None:
    for thread in prange(threads):
        _run_tasks(
            np.int64(thread), threads, queries, keys, values,
            block_tables, query_starts, context_lens, scale, window, out,
        )  # fmt: skip


@helper
def _run_tasks(
    thread: int,
    threads: int,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    block_tables: np.ndarray,
    query_starts: np.ndarray,
    context_lens: np.ndarray,
    scale: float,
    window: int,
    out: np.ndarray,
) -> None:
    _, kv_heads, head_size, block_size = keys.shape
    group = queries.shape[1] // kv_heads
    tokens_per_task = max(1, ROWS_PER_TASK // group)
    most_rows = tokens_per_task * group
    most_keys = min(context_lens.max(), window + tokens_per_task + block_size)
    q = np.empty((most_rows, head_size), np.float32)
    scores = scratch(most_rows, most_keys + 2 * WIDTH)
    mixed = scratch(most_rows, head_size)
    totals = np.empty(most_rows, np.float32)

    task = 0
    for s in range(len(context_lens)):
        end = query_starts[s + 1]
        for kv_head in range(kv_heads):
            for first in range(query_starts[s], end, tokens_per_task):
                task += 1
                if (
                    task % threads != thread
                ):  # round-robin, as neighbouring tasks cost about the same
                    continue
                tokens = min(tokens_per_task, end - first)
                rows = tokens * group
                # Count positions from the first block that the window reaches.
                position = context_lens[s] - (end - first)
                skipped = max(0, position + 1 - window) // block_size
                position -= skipped * block_size
                length = position + tokens
                table = address(block_tables[s]) + skipped
                k = Pages(address(keys[0, kv_head]), table, keys[0].size, block_size, head_size)
                v = Pages(address(values[0, kv_head]), table, keys[0].size, block_size, head_size)

                for row in range(rows):
                    query = queries[first + row // group, kv_head * group + row % group]
                    for d in range(head_size):
                        q[row, d] = query[d] * np.float32(scale)
                _score(matrix(scores), matrix(q), rows, k, v, length)
                for row in range(rows):
                    stop = position + row // group + 1  # causal: up to the token itself
                    totals[row] = _weigh(address(scores[row]), max(0, stop - window), stop, length)
                mixed[:rows] = 0
                _mix(matrix(mixed), matrix(scores), rows, v, length)
                for row in range(rows):
                    result = out[first + row // group, kv_head * group + row % group]
                    for d in range(head_size):
                        result[d] = mixed[row, d] / totals[row]


@helper
def _score(scores: Matrix, q: Matrix, rows: int, keys: Pages, values: Pages, length: int) -> None:
    """scores[rows, length] = q @ keys, block by block through the table."""
    block_size, head_size = keys.block_size, keys.head_size
    zeros = (address(_ZEROS), np.int64(0))
    last, step = (length - 1) // block_size, 2 if _takes_two_blocks(keys) else 1
    for logical in range(0, last + 1, step):
        first, here = logical * block_size, _halves(keys, logical, last, WIDTH)
        # The next block is not adjacent, so the processor needs a prefetch for it.
        pages, following = (keys, logical + step) if logical + step <= last else (values, 0)
        upcoming = _halves(pages, following, last, block_size * head_size)
        for slot in range(0, min(block_size, length - first), WIDTH):
            out, b = shifted(scores, first + slot), (here + slot, block_size)
            multiply(out, zeros, q, b, rows, head_size, upcoming + slot * head_size // 2)


@helper
def _weigh(scores: Pointer, start: int, stop: int, length: int) -> np.float32:
    """Softmax's numerators for scores[start:stop], and 0 up to `length`. Returns their sum."""
    store(scores + stop, splat(-np.inf))  # pads the last vector
    padded = (stop - start + WIDTH - 1) // WIDTH * WIDTH
    best = splat(largest(scores + start, padded))
    total = splat(0.0)
    for i in range(start, stop, WIDTH):
        weights = exp(load(scores + i) - best)
        store(scores + i, weights)
        total = total + weights
    for i in range(start):
        scores[i] = 0
    for i in range(stop, length):
        scores[i] = 0
    return sum_lanes(total)


@helper
def _mix(mixed: Matrix, weights: Matrix, rows: int, values: Pages, length: int) -> None:
    """mixed[rows, head_size] += weights @ values. It stops at `length`: 0 times NaN is NaN."""
    block_size, head_size = values.block_size, values.head_size
    for logical, first in enumerate(range(0, length, block_size)):
        block = _find(values, logical)
        following = _find(values, logical + 1) if first + block_size < length else block
        upcoming = halves(following, block_size * head_size)
        a, depth = shifted(weights, first), min(block_size, length - first)
        for d in range(0, head_size, WIDTH):
            out, b = shifted(mixed, d), (block + d, head_size)
            multiply(out, out, a, b, rows, depth, upcoming + d * block_size // 2)


@inline
def _find(pages: Pages, logical: int) -> Pointer:
    """The lookup that makes attention paged."""
    return pages.pool + pages.table[logical] * pages.block_stride


@inline
def _takes_two_blocks(pages: Pages) -> bool:
    """To fill a vector, as at the default block size on AVX-512."""
    return 2 * pages.block_size == WIDTH


@inline
def _halves(pages: Pages, logical: int, last: int, count: int) -> Pair:
    """The halves of a block's first `count` elements, or else that block and the next."""
    if _takes_two_blocks(pages):
        return _find(pages, logical), _find(pages, min(logical + 1, last))
    return halves(_find(pages, logical), count)
