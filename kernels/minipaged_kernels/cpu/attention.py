"""Paged attention that reads each block where it lies.

    keys    [block, kv_head, head_size, slot]   a vector is one dimension of WIDTH tokens
    values  [block, kv_head, slot, head_size]   a vector is WIDTH dimensions of one token

With these layouts `queries @ keys` and `weights @ values` are both the register tile, applied one
block at a time. A task is a few neighbouring tokens of one sequence with all the query heads of
one KV head: its rows share every load of K and V.

When the block size or head size is no multiple of WIDTH, a vector runs on into whatever lies next
in the pool. Lanes never mix, and those lanes are overwritten or dropped.
"""

import numpy as np
from numba import prange

from minipaged_kernels.cpu.jit import helper, kernel
from minipaged_kernels.cpu.lanes import exp, largest, sum_lanes
from minipaged_kernels.cpu.tile import multiply
from minipaged_kernels.cpu.vector import WIDTH, Pointer, address, load, splat, store

ROWS_PER_TASK = 24

_ZEROS = np.zeros(WIDTH, np.float32)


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
    most_keys = min(block_tables.shape[1] * block_size, window + tokens_per_task + block_size)
    q = np.empty((most_rows, head_size), np.float32)
    scores = np.empty((most_rows, (most_keys // WIDTH + 3) * WIDTH), np.float32)
    mixed = np.empty((most_rows, head_size + WIDTH), np.float32)
    totals = np.empty(most_rows, np.float32)

    task = 0
    for s in range(len(context_lens)):
        end = query_starts[s + 1]
        for kv_head in range(kv_heads):
            for first in range(query_starts[s], end, tokens_per_task):
                task += 1
                if task % threads != thread:  # dealt like cards, since neighbours cost alike
                    continue
                tokens = min(tokens_per_task, end - first)
                rows = tokens * group
                # Count positions from the first block that the window reaches.
                position = context_lens[s] - (end - first)
                skipped = max(0, position + 1 - window) // block_size
                position -= skipped * block_size
                table = address(block_tables[s]) + skipped
                length = position + tokens

                for row in range(rows):
                    query = queries[first + row // group, kv_head * group + row % group]
                    for d in range(head_size):
                        q[row, d] = query[d] * np.float32(scale)
                _score(scores, q, rows, keys, table, kv_head, length)
                for row in range(rows):
                    stop = position + row // group + 1  # causal: up to the token itself
                    totals[row] = _weigh(address(scores[row]), max(0, stop - window), stop, length)
                _mix(mixed, scores, rows, values, table, kv_head, length)
                for row in range(rows):
                    result = out[first + row // group, kv_head * group + row % group]
                    for d in range(head_size):
                        result[d] = mixed[row, d] / totals[row]


@helper
def _score(
    scores: np.ndarray,
    q: np.ndarray,
    rows: int,
    keys: np.ndarray,
    table: Pointer,
    kv_head: int,
    length: int,
) -> None:
    """scores[rows, length] = q @ keys, block by block through the table."""
    _, kv_heads, head_size, block_size = keys.shape
    last = (length - 1) // block_size
    for logical in range(last + 1):
        block = address(keys) + (table[logical] * kv_heads + kv_head) * head_size * block_size
        following = table[min(logical + 1, last)] - table[logical]
        first = logical * block_size
        for slot in range(0, min(block_size, length - first), WIDTH):
            multiply(
                (address(scores) + first + slot, scores.shape[1]),
                (address(_ZEROS), np.int64(0)),
                (address(q), head_size),
                (block + slot, block_size),
                rows,
                head_size,
                block + slot + following * kv_heads * head_size * block_size,
            )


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
def _mix(
    mixed: np.ndarray,
    weights: np.ndarray,
    rows: int,
    values: np.ndarray,
    table: Pointer,
    kv_head: int,
    length: int,
) -> None:
    """mixed[rows, head_size] = weights @ values. It stops at `length`: 0 times NaN is NaN."""
    _, kv_heads, block_size, head_size = values.shape
    mixed[:rows] = 0
    last = (length - 1) // block_size
    for logical in range(last + 1):
        block = address(values) + (table[logical] * kv_heads + kv_head) * head_size * block_size
        following = table[min(logical + 1, last)] - table[logical]
        first = logical * block_size
        for d in range(0, head_size, WIDTH):
            sums = (address(mixed) + d, mixed.shape[1])
            multiply(
                sums,
                sums,
                (address(weights) + first, weights.shape[1]),
                (block + d, head_size),
                rows,
                min(block_size, length - first),
                block + d + following * kv_heads * head_size * block_size,
            )
