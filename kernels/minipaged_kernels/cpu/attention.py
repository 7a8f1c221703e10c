"""Paged attention that reads each block in place.

    keys    [block, kv_head, head_size, slot]   a vector is one dimension of WIDTH tokens
    values  [block, kv_head, slot, head_size]   a vector is WIDTH dimensions of one token

With these layouts `queries @ keys` and `weights @ values` are both the register tile, applied one
block at a time. A task is a few neighbouring tokens of one sequence with all the query heads of
one KV head: its rows share every load of K and V. A 16-bit cache widens as it is loaded.

When the block size or head size is no multiple of WIDTH, a vector runs on into whatever lies next
in the pool. Lanes never mix, and those lanes are overwritten or dropped.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import scratch
from minipaged_kernels.cpu.jit import helper, inline, kernel
from minipaged_kernels.cpu.lanes import exp, largest, load_some, store_some
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.tile import Matrix, matrix, multiply, shifted
from minipaged_kernels.cpu.vector import (
    Pair,
    Pointer,
    address,
    as_bytes,
    element_size,
    load,
    splat,
    store,
    sum_lanes,
)

ROWS_PER_TASK = 24
BLOCKS_AHEAD = 4  # the processor cannot guess which block is next, so the tile prefetches it

_ZEROS = np.zeros(WIDTH, np.float32)


class Pages(NamedTuple):
    """The keys, or the values, of one sequence and one KV head."""

    pool: Pointer  # that head in physical block 0
    table: Pointer
    last: int  # the last logical block to read
    block_stride: int
    block_size: int
    head_size: int


@kernel()
def paged_attention(
    keys: np.ndarray,
    values: np.ndarray,
    queries: np.ndarray,  # [tokens, heads, head_size]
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
            np.int64(thread), threads, keys, values, queries,
            block_tables, query_starts, context_lens, scale, window, out,
        )  # fmt: skip


@helper
def _list_tasks(
    thread: int, threads: int, query_starts: np.ndarray, context_lens: np.ndarray,
    kv_heads: int, most_tokens: int,
) -> np.ndarray:  # fmt: skip
    """A thread's rows of (sequence, KV head, first token, tokens, the first token's position).

    They go round-robin, because neighbouring tasks cost about the same.
    """
    count = len(context_lens)
    tasks = np.empty((kv_heads * (count + query_starts[count] // most_tokens), 5), np.int64)
    mine = turn = 0
    for s in range(count):
        end = query_starts[s + 1]
        for kv_head in range(kv_heads):
            for first in range(query_starts[s], end, most_tokens):
                if turn == thread:
                    tokens, position = min(most_tokens, end - first), context_lens[s] - end + first
                    tasks[mine] = s, kv_head, first, tokens, position
                    mine += 1
                turn = turn + 1 if turn + 1 < threads else 0
    return tasks[:mine]


@helper
def _run_tasks(
    thread: int, threads: int, keys: np.ndarray, values: np.ndarray, queries: np.ndarray,
    block_tables: np.ndarray, query_starts: np.ndarray, context_lens: np.ndarray,
    scale: float, window: int, out: np.ndarray,
) -> None:  # fmt: skip
    _, kv_heads, head_size, block_size = keys.shape
    heads = queries.shape[1]
    group = heads // kv_heads
    most_tokens = max(1, ROWS_PER_TASK // group)
    tasks = _list_tasks(thread, threads, query_starts, context_lens, kv_heads, most_tokens)
    most_keys = min(context_lens.max(), window + most_tokens + block_size)
    q, mixed = scratch(most_tokens * group, head_size), scratch(most_tokens * group, head_size)
    scores = scratch(most_tokens * group, most_keys + 2 * WIDTH)
    totals = np.empty(most_tokens * group, np.float32)

    def find_pages(pool: np.ndarray, task: int) -> tuple[Pages, int]:
        """From the first block that the window reaches; and the task's position from there."""
        s, kv_head = tasks[task, 0], tasks[task, 1]
        tokens, position = tasks[task, 3], tasks[task, 4]
        skipped = max(0, position + 1 - window) // block_size
        position -= skipped * block_size
        head, size = address(pool) + kv_head * head_size * block_size, head_size * block_size
        table = address(block_tables) + s * block_tables.shape[1] + skipped
        last = max(0, position + tokens - 1) // block_size
        return Pages(head, table, last, kv_heads * size, block_size, head_size), position

    for task in range(len(tasks)):
        kv_head, first, tokens = tasks[task, 1], tasks[task, 2], tasks[task, 3]
        (k, position), (v, _) = find_pages(keys, task), find_pages(values, task)
        next_k, _ = find_pages(keys, min(task + 1, len(tasks) - 1))
        rows, length = tokens * group, position + tokens
        corner = (first * heads + kv_head * group) * head_size

        for token in range(tokens):
            for head in range(group):
                query = address(queries) + corner + (token * heads + head) * head_size
                _copy_scaled(_row(q, token * group + head), query, head_size, np.float32(scale))
        _score(matrix(scores), matrix(q), rows, k, v, length)
        for token in range(tokens):
            stop = position + token + 1  # causal: up to the token itself
            for row in range(token * group, (token + 1) * group):
                totals[row] = _weigh(_row(scores, row), max(0, stop - window), stop, length)
        _mix(matrix(mixed), matrix(scores), rows, v, next_k, length)
        for token in range(tokens):
            for head in range(group):
                row = token * group + head
                result = address(out) + corner + (token * heads + head) * head_size
                _copy_scaled(result, _row(mixed, row), head_size, np.float32(1) / totals[row])


@helper
def _score(scores: Matrix, q: Matrix, rows: int, keys: Pages, values: Pages, length: int) -> None:
    """scores[rows, length] = q @ keys, block by block through the table."""
    block_size, head_size, size = keys.block_size, keys.head_size, element_size(keys.pool)
    zeros = address(_ZEROS), np.int64(0)
    both = 2 * block_size == WIDTH  # two blocks fill a vector, as by default on AVX-512
    for logical in range(0, keys.last + 1, 2 if both else 1):
        first, block = logical * block_size, _find(keys, logical)
        second = _find(keys, min(logical + 1, keys.last)) if both else block + WIDTH // 2
        here: Pair = block, second
        p = _ahead(keys, values, logical)
        q2 = _ahead(keys, values, logical + 1) if both else p + block_size * head_size * size // 2
        for slot in range(0, min(block_size, length - first), WIDTH):
            done = slot * head_size * size // 2
            out, b = shifted(scores, first + slot), (here + slot, block_size)
            multiply(out, zeros, q, b, rows, head_size, (p + done, q2 + done, WIDTH * size // 2))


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
    mixed: Matrix, weights: Matrix, rows: int, values: Pages, following: Pages, length: int
) -> None:
    """mixed[rows, head_size] = weights @ values. It stops at `length`: 0 times NaN is NaN."""
    block_size, head_size, size = values.block_size, values.head_size, element_size(values.pool)
    zeros = address(_ZEROS), np.int64(0)
    for logical in range(values.last + 1):
        first, block = logical * block_size, _find(values, logical)
        p = _ahead(values, following, logical)
        q = p + block_size * head_size * size // 2
        a, depth = shifted(weights, first), min(block_size, length - first)
        for d in range(0, head_size, WIDTH):
            out, b, done = shifted(mixed, d), (block + d, head_size), d * block_size * size // 2
            upcoming = p + done, q + done, WIDTH * size // 2
            multiply(out, out if logical else zeros, a, b, rows, depth, upcoming)


@inline
def _find(pages: Pages, logical: int) -> Pointer:
    """The lookup that makes attention paged."""
    return pages.pool + pages.table[logical] * pages.block_stride


@inline
def _ahead(pages: Pages, following: Pages, logical: int) -> Pointer:
    """The block that is read BLOCKS_AHEAD after this one."""
    logical += BLOCKS_AHEAD
    if logical <= pages.last:
        return as_bytes(_find(pages, logical))
    return as_bytes(_find(following, min(logical - pages.last - 1, following.last)))


@inline
def _row(array: np.ndarray, row: int) -> Pointer:
    return address(array) + row * array.shape[1]


@inline
def _copy_scaled(target: Pointer, source: Pointer, count: int, factor: np.float32) -> None:
    for i in range(0, count, WIDTH):
        x = load_some(source + i, count - i, np.float32(0))
        store_some(target + i, count - i, x * splat(factor))
