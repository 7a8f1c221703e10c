"""The float32 matmul for a prompt's many rows, on the wide tile.

Widening 16-bit weights would cost that tile four instructions beside its 24 multiply-adds. So two
panels are widened once, into the L2 cache, for all the rows. The sums run in the usual order, and
so have the same bits.
"""

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import scratch
from minipaged_kernels.cpu.jit import helper, kernel
from minipaged_kernels.cpu.stealing import nothing_taken, share, take
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.tile import (
    TILE_ROWS,
    from_row,
    matrix,
    multiply_wide,
    row_of,
    shifted,
)
from minipaged_kernels.cpu.vector import address, as_bytes, load, store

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
                    vector = load(panel + (side * inputs + k) * step)
                    store(address(widened) + (2 * k + side) * WIDTH, vector)
                rows = shifted(from_row(matrix(x), first), done)
                weights = address(widened), address(widened) + WIDTH, np.int64(2 * WIDTH)
                # Each tile fetches the next one's rows, a share of this with every input.
                following = as_bytes(row_of(rows, TILE_ROWS // 2))
                upcoming = following, following, (end - first) * x.itemsize
                multiply_wide(result, sums, rows, weights, end - first, depth, upcoming)
                sums = result
