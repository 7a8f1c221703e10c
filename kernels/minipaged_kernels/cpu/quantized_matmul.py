"""Matrix products on quantised weights, for one matrix or for a layer's experts."""

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import scratch
from minipaged_kernels.cpu.jit import helper, inline, kernel
from minipaged_kernels.cpu.matmul import LOOK_AHEAD, ROWS_PER_PASS, STREAMS
from minipaged_kernels.cpu.quantized_rows import RECORD
from minipaged_kernels.cpu.quantized_tile import (
    INTEGER_TILE_ROWS,
    Operands,
    build_holding_weights,
    holding_sums,
)
from minipaged_kernels.cpu.stealing import nothing_taken, share, take
from minipaged_kernels.cpu.steps import read_layout
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.tile import Matrix, from_row, matrix, shifted
from minipaged_kernels.cpu.vector import Pointer, address

# With up to so many rows in the mean pass, memory is the limit, and panels are read side by side.
STREAMED_ROWS, STREAMED_ROWS_OF_8_BITS = 16, 4
INTEGER_STREAMS = STREAMS if WIDTH == 32 else 2  # with AVX2, two are about 5% faster than four

# Each has loops of its own. In one loop for all, the weights would not stay in registers.
_q2_k = build_holding_weights(2, 2, groups=2, has_minimums=True)
_q3_k_or_q6_k = build_holding_weights(3, 6, groups=2, has_minimums=False)
_q4_with_minimums = build_holding_weights(4, 4, groups=1, has_minimums=True)
_q5_with_minimums = build_holding_weights(5, 5, groups=1, has_minimums=True)
_q4_or_q5 = build_holding_weights(4, 5, groups=1, has_minimums=False)
_iq4_or_8_bits = build_holding_weights(4, 8, groups=1, has_minimums=False)


@kernel()
def quantized_matmul(
    panels: np.ndarray,  # [experts, panels, blocks, a block's bytes]
    fields: np.ndarray,  # of the Layout
    bias: np.ndarray,
    records: np.ndarray,  # [steps, rows, RECORD]
    starts: np.ndarray,  # rows `starts[e]` to `starts[e + 1]` are expert e's
    out: np.ndarray,
    threads: int,
) -> None:
    taken = nothing_taken(threads)
    for thread in prange(threads):
        _tasks(np.int64(thread), threads, taken, panels, fields, bias, records, starts, out)


@helper
def _tasks(
    thread: int, threads: int, taken: np.ndarray, panels: np.ndarray, fields: np.ndarray,
    bias: np.ndarray, records: np.ndarray, starts: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """A thread's panels are cut into runs. A task is one panel of each run, for a pass of rows."""
    experts, count, blocks, block_bytes = panels.shape
    layout = read_layout(fields)
    passes = [
        (expert, first)
        for expert in range(experts)
        for first in range(starts[expert], starts[expert + 1], ROWS_PER_PASS)
    ]
    streamed_rows = STREAMED_ROWS_OF_8_BITS if layout.bits == 8 else STREAMED_ROWS
    streams = INTEGER_STREAMS if len(out) <= streamed_rows * len(passes) else 1
    sums = scratch(streams * min(len(out), ROWS_PER_PASS), WIDTH)
    for turn in range(threads):
        owner = (thread + turn) % threads
        start, stop = share(count, owner, threads)
        run = (stop - start + streams - 1) // streams
        while True:
            task = take(taken, thread, owner, len(passes) * run)
            if task < 0:
                break
            (expert, first), number = passes[task // run], start + task % run
            operands = Operands(
                address(records) + first * RECORD,
                min(ROWS_PER_PASS, starts[expert + 1] - first),
                len(out) * RECORD,
                address(panels) + (expert * count + number) * blocks * block_bytes,
                (stop - number + run - 1) // run,  # the last run may be shorter
                run,
                blocks,
                block_bytes,
                layout,
            )
            result = shifted(from_row(matrix(out), first), number * WIDTH)
            _multiply(result, address(bias) + number * WIDTH, operands, address(sums))


@inline
def _multiply(out: Matrix, bias: Pointer, operands: Operands, sums: Pointer) -> None:
    layout = operands.layout
    if layout.bits == 8 and operands.streams == 1:
        # Several tiles read this panel in turn, and share the fetching of the next.
        is_shared = operands.rows > INTEGER_TILE_ROWS
        ahead = operands.panel + (
            operands.blocks * operands.block_bytes if is_shared else LOOK_AHEAD
        )
        start, x = (bias, np.int64(0)), (operands.records, np.int64(RECORD))
        upcoming = ahead, ahead, operands.block_bytes
        holding_sums(out, start, x, operands, operands.rows, operands.blocks, upcoming)
    elif layout.bits == 8 or layout.is_iq4:
        _iq4_or_8_bits(out, bias, operands, sums)
    elif layout.groups == 2 and layout.kinds == 2:
        _q2_k(out, bias, operands, sums)
    elif layout.groups == 2:
        _q3_k_or_q6_k(out, bias, operands, sums)
    elif layout.kinds == 2 and layout.bits == 4:
        _q4_with_minimums(out, bias, operands, sums)
    elif layout.kinds == 2:
        _q5_with_minimums(out, bias, operands, sums)
    else:
        _q4_or_q5(out, bias, operands, sums)
