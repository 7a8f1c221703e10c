"""The float32 matmul for a prompt's many rows, where AVX-512 has the registers for a wider tile.

The usual tile loads 13 times for its 24 multiply-adds, and spends two more instructions on widening
weights. Here two panels are widened once, into the L2 cache. A tile of half the height and twice
the width then loads 10 times, and does nothing else. The sums run in the same order, and so have
the same bits.
"""

from typing import Any

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import scratch
from minipaged_kernels.cpu.jit import helper, inline, kernel
from minipaged_kernels.cpu.stealing import nothing_taken, share, take
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.tile import (
    TILE_ROWS,
    Matrix,
    Upcoming,
    build_multiply,
    from_row,
    matrix,
    row_of,
    shifted,
)
from minipaged_kernels.cpu.vector import Pointer, address, as_bytes, fence, fma, load, splat, store

FEWEST_WIDE_ROWS = 96  # fewer do not repay the widening
MOST_ROWS = 264  # of a task
DEPTH = 1024  # so many inputs' weights stay in the L2 cache


def suits_wide_tile(rows: int, panels: int, threads: int) -> bool:
    """Its tasks are large, and every thread needs several for all to finish together."""
    tasks = panels // 2 * -(-rows // MOST_ROWS)
    return rows >= FEWEST_WIDE_ROWS and panels % 2 == 0 and tasks >= 4 * threads


@kernel()
def wide_matmul(
    panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """`matmul` for an even number of panels."""
    taken = nothing_taken(threads)
    for thread in prange(threads):
        _tasks(np.int64(thread), threads, taken, panels, bias, x, out)


@helper
def _tasks(
    thread: int, threads: int, taken: np.ndarray,
    panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """A task is two panels and one pass of rows."""
    count, inputs, step = panels.shape
    passes = (len(x) + MOST_ROWS - 1) // MOST_ROWS
    widened = scratch(DEPTH, 2 * WIDTH)
    for turn in range(threads):
        owner = (thread + turn) % threads
        start, stop = share(count // 2 * passes, owner, threads)
        while True:
            task = take(taken, thread, owner, stop - start)
            if task < 0:
                break
            index, pair = divmod(start + task, count // 2)
            first, end = share(len(x), index, passes)
            result = shifted(from_row(matrix(out), first), 2 * pair * WIDTH)
            sums = address(bias) + 2 * pair * WIDTH, np.int64(0)
            for done in range(0, inputs, DEPTH):
                depth = min(DEPTH, inputs - done)
                panel = address(panels) + (2 * pair * inputs + done) * step
                for k, side in np.ndindex(depth, 2):
                    weights = load(panel + (side * inputs + k) * step)
                    store(address(widened) + (2 * k + side) * WIDTH, weights)
                rows = shifted(from_row(matrix(x), first), done)
                unused = as_bytes(panel), as_bytes(panel), np.int64(0)  # prefetching gains nothing
                _multiply(result, sums, rows, matrix(widened), end - first, depth, unused)
                sums = result


def _build_products(height: int) -> Any:
    @inline
    def add_products(
        sums: Pointer, a: Matrix, b: Matrix, depth: int, unused: Upcoming, spacing: int
    ) -> None:
        for k in range(depth):
            fence()  # two rounds at once would need more registers than there are
            left, right = load(row_of(b, k)), load(row_of(b, k) + WIDTH)
            for row in range(height):
                x = splat(row_of(a, row)[k])
                sums[2 * row] = fma(x, left, sums[2 * row])
                sums[2 * row + 1] = fma(x, right, sums[2 * row + 1])

    return add_products


_multiply = build_multiply(TILE_ROWS // 2, _build_products, vectors=2)
