"""Matrix products on packed weights, in any format of floats.

A matrix is cut into panels of WIDTH outputs: [panel, step along the inputs, that step's weights].
So the weights lie in the order in which they are read.
"""

from functools import partial

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import CACHE_LINE
from minipaged_kernels.cpu.jit import inline, kernel
from minipaged_kernels.cpu.stealing import likely_next, nothing_taken, share, take
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.tile import TILE_ROWS, Upcoming, build_products, build_tile, multiply
from minipaged_kernels.cpu.vector import Pointer, address, as_bytes

ROWS_PER_PASS = 60  # this many rows of x stay in the L2 cache while the panels go by
STREAMS = 4  # memory delivers several at once faster than one
LOOK_AHEAD = 4096  # bytes, over all of a thread's streams


@kernel()
def matmul(
    panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """out = x @ weight.T + bias."""
    taken = nothing_taken(threads)
    for thread in prange(threads):
        _matmul_tasks(np.int64(thread), threads, taken, panels, bias, x, out)


@inline
def _matmul_tasks(
    thread: int, threads: int, taken: np.ndarray,
    panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """A task is one panel and one pass of rows. In each pass, a thread streams through its own."""
    count, depth, step = panels.shape
    panel_bytes, step_bytes, _ = panels.strides
    rows, outputs = out.shape
    passes = (rows + ROWS_PER_PASS - 1) // ROWS_PER_PASS
    for turn in range(threads):
        owner = (thread + turn) % threads
        start, stop = share(count, owner, threads)
        owned = stop - start
        while True:
            task = take(taken, thread, owner, passes * owned)
            if task < 0:
                break
            first, number = task // owned * ROWS_PER_PASS, start + task % owned
            height = min(ROWS_PER_PASS, rows - first)
            panel = address(panels) + number * depth * step
            upcoming = just_ahead(panel, step_bytes, LOOK_AHEAD)
            if height > TILE_ROWS:  # the tiles read this panel in turn, and fetch the next
                following = start + likely_next(task, thread, owner, owned)
                p = as_bytes(address(panels)) + following * panel_bytes
                upcoming = p, p + panel_bytes // 2, step_bytes // 2
            multiply(
                (address(out) + first * outputs + number * WIDTH, outputs),
                (address(bias) + number * WIDTH, np.int64(0)),  # the same for every row
                (address(x) + first * x.shape[1], x.shape[1]),
                (panel, step),
                height,
                depth,
                upcoming,
            )


@kernel()
def matvec(
    panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """`matmul` for one row."""
    taken = nothing_taken(threads)
    for thread in prange(threads):
        _matvec_tasks(np.int64(thread), threads, taken, panels, bias, x, out)


@inline
def _matvec_tasks(
    thread: int, threads: int, taken: np.ndarray,
    panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """A thread's panels are cut into runs. A task reads one panel of each run, side by side."""
    count, depth, step = panels.shape
    for turn in range(threads):
        owner = (thread + turn) % threads
        start, stop = share(count, owner, threads)
        run = (stop - start + STREAMS - 1) // STREAMS
        while True:
            task = take(taken, thread, owner, run)
            if task < 0:
                break
            number = start + task
            panel = address(panels) + number * depth * step
            side_by_side(
                (address(out) + number * WIDTH, run * WIDTH),
                (address(bias) + number * WIDTH, run * WIDTH),
                (address(x), np.int64(0)),
                (panel, step),
                (stop - number + run - 1) // run,  # the last run may be shorter
                depth,
                just_ahead(panel, panels.strides[1], LOOK_AHEAD // STREAMS),
                run * depth * step,
            )


@inline
def just_ahead(panel: Pointer, step_bytes: int, distance: int) -> Upcoming:
    ahead = as_bytes(panel) + distance
    return ahead, ahead + CACHE_LINE, step_bytes


side_by_side = build_tile(STREAMS, partial(build_products, side_by_side=True))
