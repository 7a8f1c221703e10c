"""Linear layers on packed weights.

Decoding multiplies a few rows by every weight of the model, so its speed is the speed at which
weights arrive from memory. They are therefore kept in the checkpoint's own precision (16 bits
widen to float32 exactly), and in the order in which they are read.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from minipaged_kernels.cpu.buffers import aligned_empty
from minipaged_kernels.cpu.jit import FEW_ROWS, helper, kernel, thread_count
from minipaged_kernels.cpu.tile import halves, multiply
from minipaged_kernels.cpu.vector import (
    WIDENS_FLOAT16,
    WIDTH,
    address,
    fma,
    lane,
    load,
    prefetch,
    registers,
    splat,
    store,
)

ROWS_PER_PASS = 60  # this many rows of x stay in the L2 cache while the panels go by
STREAMS = 4  # memory delivers several at once faster than one
LOOK_AHEAD = 16  # vectors

_STORED_AS = {torch.bfloat16: np.uint16, torch.float16: np.int16, torch.float32: np.float32}


class PackedLinear:
    """A matrix cut into panels of WIDTH outputs, each contiguous: [panel, input, WIDTH]."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        if weight.dtype not in _STORED_AS or (weight.dtype == torch.float16 and not WIDENS_FLOAT16):
            weight = weight.float()
        self.outputs, self.inputs = weight.shape
        count = -(-self.outputs // WIDTH)
        self.panels = aligned_empty((count, self.inputs, WIDTH), _STORED_AS[weight.dtype])
        self.bias = np.zeros(count * WIDTH, np.float32)
        if bias is not None:
            self.bias[: self.outputs] = bias.float().numpy(force=True)

        whole = self.outputs // WIDTH
        panels = torch.from_numpy(self.panels).view(weight.dtype)
        _pack(panels[:whole], weight[: whole * WIDTH])
        if whole < count:  # zeros fill the last panel
            missing = count * WIDTH - self.outputs
            last = torch.nn.functional.pad(weight[whole * WIDTH :], (0, 0, 0, missing))
            _pack(panels[whole:], last)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        padded = len(self.bias)
        out = np.empty((len(x), padded), np.float32)
        if len(x) == 1:
            matvec(self.panels, self.bias, x, out, thread_count())
        else:
            matmul(self.panels, self.bias, x, out)
        if padded == self.outputs:
            return out
        trimmed = np.empty((len(x), self.outputs), np.float32)
        copy_columns(out, trimmed)
        return trimmed

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        out = np.empty((len(ids), self.inputs), np.float32)
        unpack_rows(self.panels, ids, out)
        return out


def _pack(panels: Tensor, rows: Tensor) -> None:
    """Copy rows [panel * WIDTH, input] into panels [panel, input, WIDTH]."""
    count, inputs, _ = panels.shape
    # bfloat16 interleaves a panel's two halves: a shift and a mask then widen all of it.
    parts = 2 if rows.dtype == torch.bfloat16 else 1
    source = rows.reshape(count, parts, WIDTH // parts, inputs).permute(0, 3, 2, 1)
    panels.view(source.shape).copy_(source)


@kernel()
def matmul(panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """out = x @ weight.T + bias. Each thread streams through its own run of panels."""
    rows, inputs = x.shape
    outputs = out.shape[1]
    for first in range(0, rows, ROWS_PER_PASS):
        for index in prange(len(panels)):
            column = np.int64(index) * WIDTH
            panel = address(panels) + column * inputs
            multiply(
                (address(out) + first * outputs + column, outputs),
                (address(bias) + column, np.int64(0)),  # every row starts from the same bias
                (address(x) + first * inputs, inputs),
                (panel, np.int64(WIDTH)),
                min(ROWS_PER_PASS, rows - first),
                inputs,
                halves(panel + inputs * WIDTH, inputs * WIDTH),  # the next panel
            )


@kernel()
def matvec(
    panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """`matmul` for one row. Each thread cuts its panels into runs, and reads them side by side."""
    for index in prange(threads):
        thread = np.int64(index)
        first, stop = len(panels) * thread // threads, len(panels) * (thread + 1) // threads
        run = (stop - first + STREAMS - 1) // STREAMS
        for panel in range(first, first + run):
            _side_by_side(panels, bias, x, out, panel, run, stop - 1)


@helper
def _side_by_side(
    panels: np.ndarray, bias: np.ndarray, x: np.ndarray, out: np.ndarray,
    first: int, run: int, last: int,
) -> None:  # fmt: skip
    """One row times several panels. Their sums are independent, so their latencies overlap."""

    def column(stream: int) -> int:
        return min(first + stream * run, last) * WIDTH  # a stream with no panel repeats the last

    inputs, sums = x.shape[1], registers(STREAMS)
    for stream in range(STREAMS):
        sums[stream] = load(address(bias) + column(stream))
    for k in range(inputs):
        for stream in range(STREAMS):
            weights = address(panels) + column(stream) * inputs + k * WIDTH
            for half in halves(weights + LOOK_AHEAD * WIDTH, WIDTH):  # may be two cache lines
                prefetch(half)
            sums[stream] = fma(splat(x[0, k]), load(weights), sums[stream])
    for stream in range(STREAMS):
        store(address(out) + column(stream), sums[stream])


@kernel(serial_below=FEW_ROWS)
def unpack_rows(panels: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    inputs = out.shape[1]
    for row in prange(len(ids)):
        panel = address(panels) + ids[row] // WIDTH * inputs * WIDTH
        for k in range(inputs):
            out[row, k] = lane(load(panel + k * WIDTH), ids[row] % WIDTH)


@kernel(serial_below=FEW_ROWS)
def copy_columns(source: np.ndarray, out: np.ndarray) -> None:
    """`out[:] = source[:, :n]`, as a kernel so that a recording repeats it."""
    for row in prange(len(out)):
        for column in range(out.shape[1]):
            out[row, column] = source[row, column]
