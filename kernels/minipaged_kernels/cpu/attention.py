"""Paged attention that reads each block in place.

    keys    [block, kv_head, head_size, slot]   a vector is one dimension of WIDTH tokens
    values  [block, kv_head, slot, head_size]   a vector is WIDTH dimensions of one token

With these layouts `queries @ keys` and `weights @ values` are both the register tile, applied one
block at a time. The rows are a task's tokens (`tasks.py`) with all the query heads of a KV head, so
they share every load of K and V. A 16-bit cache widens as it is loaded.

When the block size or head size is no multiple of WIDTH, a vector runs on into whatever lies next
in the pool. Lanes never mix, and those lanes are overwritten or dropped.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import CACHE_LINE, scratch
from minipaged_kernels.cpu.jit import helper, inline, kernel
from minipaged_kernels.cpu.lanes import exp, largest, load_some, store_some
from minipaged_kernels.cpu.stealing import likely_next, nothing_taken, share, take
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.tasks import Task, list_tasks
from minipaged_kernels.cpu.tile import (
    HAS_WIDE_TILE,
    TILE_ROWS,
    Matrix,
    Upcoming,
    build_multiply,
    build_products,
    build_wide_products,
    from_row,
    matrix,
    multiply,
    multiply_wide,
    shifted,
)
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
WIDE_ROWS = 18  # a task with more is surely a prompt's
PROMPT_SPAN = 64  # blocks: few enough that their values stay in the L2 cache from tile to tile
BLOCKS_AHEAD = 4  # the processor cannot guess which block is next, so the tile prefetches it

_ZEROS = np.zeros(2 * WIDTH, np.float32)


class Pages(NamedTuple):
    """The keys, or the values, of one sequence and some neighbouring KV heads."""

    pool: Pointer  # the first of those heads, in physical block 0
    heads: int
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
    taken = nothing_taken(threads)
    for thread in prange(threads):
        _run_tasks(
            np.int64(thread), threads, taken, keys, values, queries,
            block_tables, query_starts, context_lens, scale, window, out,
        )  # fmt: skip


@helper
def _run_tasks(
    thread: int, threads: int, taken: np.ndarray, keys: np.ndarray, values: np.ndarray,
    queries: np.ndarray, block_tables: np.ndarray, query_starts: np.ndarray,
    context_lens: np.ndarray, scale: float, window: int, out: np.ndarray,
) -> None:  # fmt: skip
    _, kv_heads, head_size, block_size = keys.shape
    heads = queries.shape[1]
    group = heads // kv_heads
    most_tokens = max(1, ROWS_PER_TASK // group)
    tasks = list_tasks(threads, query_starts, context_lens, kv_heads, most_tokens)
    longest = max(context_lens)  # with `.max()`, each start would import all of Numba's array math
    most_keys = min(longest, window + most_tokens + block_size)
    q, mixed = scratch(most_tokens * group, head_size), scratch(most_tokens * group, head_size)
    scores = scratch(most_tokens * group, most_keys + 2 * WIDTH)
    totals = np.empty(most_tokens * group, np.float32)

    def find_pages(pool: np.ndarray, task: Task) -> tuple[Pages, int]:
        """From the first block that the window reaches; and the task's position from there."""
        skipped = max(0, task.position + 1 - window) // block_size
        position, size = task.position - skipped * block_size, head_size * block_size
        table = address(block_tables) + task.sequence * block_tables.shape[1] + skipped
        last = max(0, position + task.tokens - 1) // block_size
        head = address(pool) + task.kv_head * size
        pages = Pages(head, task.kv_heads, table, last, kv_heads * size, block_size, head_size)
        return pages, position

    def place(task: Task, head: int, token: int) -> tuple[int, int]:
        """The first of `group` rows: in the task's matrices, and in `queries` and `out`."""
        outside = (task.first + token) * heads + (task.kv_head + head) * group
        return (head * task.tokens + token) * group, outside

    for turn in range(threads):
        owner = (thread + turn) % threads
        start, end = share(len(tasks), owner, threads)
        while True:
            index = take(taken, thread, owner, end - start)
            if index < 0:
                break
            task = tasks[start + index]
            (k, position), (v, _) = find_pages(keys, task), find_pages(values, task)
            following = tasks[start + likely_next(index, thread, owner, end - start)]
            next_k, _ = find_pages(keys, following)
            rows, length = task.tokens * group, position + task.tokens  # for each KV head

            for head, token in np.ndindex(task.kv_heads, task.tokens):
                row, outside = place(task, head, token)
                for i in range(group):
                    query = address(queries) + (outside + i) * head_size
                    _copy_scaled(_row(q, row + i), query, head_size, np.float32(scale))
            _score(matrix(scores), matrix(q), rows, k, v, length)
            for head, token in np.ndindex(task.kv_heads, task.tokens):
                row, _ = place(task, head, token)
                stop = position + token + 1  # causal: up to the token itself
                for i in range(row, row + group):
                    totals[i] = _weigh(_row(scores, i), max(0, stop - window), stop, length)
            _mix(matrix(mixed), matrix(scores), rows, v, next_k, length)
            for head, token in np.ndindex(task.kv_heads, task.tokens):
                row, outside = place(task, head, token)
                for i in range(group):
                    result, total = address(out) + (outside + i) * head_size, totals[row + i]
                    _copy_scaled(result, _row(mixed, row + i), head_size, np.float32(1) / total)


@helper
def _score(scores: Matrix, q: Matrix, rows: int, keys: Pages, values: Pages, length: int) -> None:
    """For each KV head, scores[rows, length] = q @ keys, block by block through the table."""
    block_size, head_size, size = keys.block_size, keys.head_size, element_size(keys.pool)
    zeros = address(_ZEROS), np.int64(0)
    both = 2 * block_size == WIDTH  # two blocks fill a vector, as by default on AVX-512
    if HAS_WIDE_TILE and both and rows > WIDE_ROWS and keys.heads == 1:
        return _score_wide(scores, q, rows, keys, values)
    for logical in range(0, keys.last + 1, 2 if both else 1):
        first, block = logical * block_size, _find(keys, logical)
        second = _find(keys, min(logical + 1, keys.last)) if both else block + WIDTH // 2
        here: Pair = block, second
        p = _ahead(keys, values, logical)
        r = _ahead(keys, values, logical + 1) if both else p + block_size * head_size * size // 2
        for head in range(keys.heads):
            start, a = head * block_size * head_size, from_row(q, head * rows)
            for slot in range(0, min(block_size, length - first), WIDTH):
                out = shifted(from_row(scores, head * rows), first + slot)
                b, done = (here + start + slot, block_size), (start + slot * head_size // 2) * size
                multiply(out, zeros, a, b, rows, head_size, (p + done, r + done, WIDTH * size // 2))


@inline
def _score_wide(scores: Matrix, q: Matrix, rows: int, keys: Pages, values: Pages) -> None:
    """Four blocks at a time. It prefetches only one, as most tasks of a prompt find them cached."""
    zeros, last = (address(_ZEROS), np.int64(0)), keys.last
    for logical in range(0, last + 1, 4):
        left: Pair = _find(keys, logical), _find(keys, min(logical + 1, last))
        right: Pair = _find(keys, min(logical + 2, last)), _find(keys, min(logical + 3, last))
        out, p = shifted(scores, logical * keys.block_size), _ahead(keys, values, logical)
        upcoming = p, p, keys.block_size * element_size(keys.pool)
        multiply_wide(out, zeros, q, (left, right, keys.block_size), rows, keys.head_size, upcoming)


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
    """mixed[rows, head_size] = weights @ values. It stops at `length`: later slots may hold NaN."""
    block_size, head_size = values.block_size, values.head_size
    zeros = address(_ZEROS), np.int64(0)
    unused = as_bytes(values.pool), as_bytes(values.pool), np.int64(0)  # see `add_blocks`
    # A prompt keeps its sums in registers over many blocks. A decode is memory-bound, so it takes
    # one block at a time, and reads that from end to end.
    span = PROMPT_SPAN if rows > TILE_ROWS else 1
    is_wide = HAS_WIDE_TILE and rows > TILE_ROWS and head_size % (2 * WIDTH) == 0
    for logical in range(0, values.last + 1, span):
        first = logical * block_size
        depth = min(span * block_size, length - first)
        for head in range(values.heads):
            a = shifted(from_row(weights, head * rows), first)
            for d in range(0, head_size, 2 * WIDTH if is_wide else WIDTH):
                out = shifted(from_row(mixed, head * rows), d)
                b = values, following, logical, head * block_size * head_size + d
                operands = out, out if logical else zeros, a, b, rows, depth, unused
                if HAS_WIDE_TILE and is_wide:  # the constant spares other processors compiling it
                    _multiply_blocks_wide(*operands)
                else:
                    _multiply_blocks(*operands)


def _build_blocks(height: int, is_wide: bool = False) -> Any:
    """The tile's loop, for a `b` whose rows are spread over blocks."""
    add_products = build_wide_products(height) if is_wide else build_products(height)

    @inline
    def add_blocks(
        sums: Pointer, a: Matrix, b: Any, depth: int, unused: Upcoming, spacing: int
    ) -> None:
        """It finds what to prefetch by itself, through the table."""
        values, following, logical, offset = b
        size = element_size(values.pool)
        for first in range(0, depth, values.block_size):
            block, stride = _find(values, logical) + offset, values.head_size
            p = _ahead(values, following, logical) + offset * size
            upcoming = p, p + CACHE_LINE, values.head_size * size
            slots = min(values.block_size, depth - first)
            weights = shifted(a, first)
            if is_wide:
                add_products(
                    sums, weights, (block, block + WIDTH, stride), slots, upcoming, spacing
                )
            else:
                add_products(sums, weights, (block, stride), slots, upcoming, spacing)
            logical += 1

    return add_blocks


_multiply_blocks = build_multiply(TILE_ROWS, _build_blocks)
_multiply_blocks_wide = build_multiply(TILE_ROWS // 2, partial(_build_blocks, is_wide=True), 2)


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
