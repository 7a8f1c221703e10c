"""Many experts' matmuls in one launch, on the tiles of `matmul.py` and with the same bits."""

import numpy as np
from numba import prange

from minipaged_kernels.cpu.jit import inline, kernel
from minipaged_kernels.cpu.matmul import (
    LOOK_AHEAD,
    STREAMS,
    just_ahead,
    side_by_side,
)
from minipaged_kernels.cpu.stealing import nothing_taken, share, take
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.tile import TILE_ROWS, multiply
from minipaged_kernels.cpu.vector import address, as_bytes


@kernel()
def grouped_matmul(
    panels: np.ndarray,  # [experts, panels, steps, a step's weights]
    zeros: np.ndarray,
    x: np.ndarray,
    starts: np.ndarray,  # rows `starts[e]` to `starts[e + 1]` are expert e's
    out: np.ndarray,
    threads: int,
) -> None:
    taken = nothing_taken(threads)
    for thread in prange(threads):
        _tasks(np.int64(thread), threads, taken, panels, zeros, x, starts, out)


@inline
def _tasks(
    thread: int, threads: int, taken: np.ndarray,
    panels: np.ndarray, zeros: np.ndarray, x: np.ndarray, starts: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """An expert's panels are cut into runs, as in `matvec`. A task is one panel of each run."""
    experts, count, depth, step = panels.shape
    _, panel_bytes, step_bytes, _ = panels.strides
    outputs, run = out.shape[1], (count + STREAMS - 1) // STREAMS
    chosen = [expert for expert in range(experts) if starts[expert] < starts[expert + 1]]
    start_of_sums = address(zeros), np.int64(0)
    for turn in range(threads):
        owner = (thread + turn) % threads
        start, stop = share(len(chosen) * run, owner, threads)
        while True:
            task = take(taken, thread, owner, stop - start)
            if task < 0:
                break
            expert, number = chosen[(start + task) // run], (start + task) % run
            first, rows = starts[expert], starts[expert + 1] - starts[expert]
            weights = address(panels) + expert * count * depth * step
            inputs, result = address(x) + first * x.shape[1], address(out) + first * outputs
            if rows == 1:
                panel = weights + number * depth * step
                side_by_side(
                    (result + number * WIDTH, run * WIDTH),
                    start_of_sums,
                    (inputs, np.int64(0)),
                    (panel, step),
                    (count - number + run - 1) // run,
                    depth,
                    just_ahead(panel, step_bytes, LOOK_AHEAD // STREAMS),
                    run * depth * step,
                )
                continue
            # More rows take one panel at a time, so they take neighbours.
            for index in range(number * STREAMS, min(count, (number + 1) * STREAMS)):
                panel = weights + index * depth * step
                upcoming = just_ahead(panel, step_bytes, LOOK_AHEAD)
                if rows > TILE_ROWS:
                    p = as_bytes(panel) + panel_bytes
                    upcoming = p, p + panel_bytes // 2, step_bytes // 2
                multiply(
                    (result + index * WIDTH, outputs),
                    start_of_sums,
                    (inputs, x.shape[1]),
                    (panel, step),
                    rows,
                    depth,
                    upcoming,
                )
