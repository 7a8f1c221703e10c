"""Linear layers: packing a checkpoint's matrix into panels, and calling the matmul on them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from minipaged_kernels.cpu import formats
from minipaged_kernels.cpu.buffers import CACHE_LINE, Arena
from minipaged_kernels.cpu.grouped_matmul import grouped_matmul
from minipaged_kernels.cpu.jit import FEW_ROWS, kernel, thread_count
from minipaged_kernels.cpu.matmul import matmul, matvec
from minipaged_kernels.cpu.target import CONVERTS_FLOAT16, WIDTH
from minipaged_kernels.cpu.tile import HAS_WIDE_TILE
from minipaged_kernels.cpu.vector import address, lane, load
from minipaged_kernels.cpu.wide_matmul import suits_wide_tile, wide_matmul
from minipaged_kernels.matrices import WEIGHTS_AT_ONCE, Matrix, QuantizedMatrix

CACHE_WAY = 4096  # addresses this far apart compete for one set of the L1 cache, of 8 to 12 lines


class PackedLinear:
    """What the formats have in common. Each says how to pack, and how to multiply."""

    def __init__(self, weight: Matrix, bias: Tensor | None, arena: Arena) -> None:
        self.outputs, self.inputs = weight.shape
        count = -(-self.outputs // WIDTH)
        self.bias = np.zeros(count * WIDTH, np.float32)
        if bias is not None:
            self.bias[: self.outputs] = bias.float().numpy(force=True)

        at_once = max(1, WEIGHTS_AT_ONCE // (WIDTH * self.inputs))
        for first in range(0, count, at_once):
            packed = self.pack(_whole_panels(weight[first * WIDTH : (first + at_once) * WIDTH]))
            if first == 0:
                self.panels = arena.empty((count, *packed.shape[1:]), packed.dtype)
            self.panels[first : first + at_once] = packed

    def pack(self, rows: Any) -> np.ndarray:
        """[panels * WIDTH, inputs] -> [panels, steps, a step's weights], in a dtype of `formats`.

        It may be a transposed view, which is then copied only once.
        """
        raise NotImplementedError

    def unpack(self, ids: np.ndarray, out: np.ndarray) -> None:
        raise NotImplementedError

    def multiply(self, x: np.ndarray, out: np.ndarray) -> None:
        raise NotImplementedError

    def multiply_grouped(
        self, panels: np.ndarray, x: np.ndarray, starts: np.ndarray, out: np.ndarray
    ) -> None:
        """For experts that are packed as this layer is. Rows from `starts[e]` on are expert e's."""
        raise NotImplementedError

    def __call__(self, x: np.ndarray) -> np.ndarray:
        out = np.empty((len(x), len(self.bias)), np.float32)
        self.multiply(x, out)
        return without_padding(out, self.outputs)

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        out = np.empty((len(ids), self.inputs), np.float32)
        self.unpack(ids, out)
        return out


def _whole_panels(rows: Matrix) -> Matrix:
    """Zeros fill the last one."""
    missing = -len(rows) % WIDTH
    if isinstance(rows, QuantizedMatrix):
        return replace(rows, data=np.pad(rows.data, [(0, missing), (0, 0), (0, 0)]))
    rows = rows.detach().cpu()
    # GPT-2's matrices arrive transposed, and the formats view a row's numbers as words.
    return (F.pad(rows, (0, 0, 0, missing)) if missing else rows).contiguous()


class Float32Linear(PackedLinear):
    """Float32 products. Weights stay in the checkpoint's 16 bits, which widen exactly."""

    has_wide_tile = HAS_WIDE_TILE

    def pack(self, rows: Tensor) -> np.ndarray:
        # NumPy transposes these faster than torch, and leaves no threads spinning.
        rows = rows.unflatten(0, (-1, WIDTH))
        if rows.dtype == torch.bfloat16:
            low, high = np.split(as_format(rows, formats.BFLOAT16), 2, axis=1)
            return (high.astype(formats.BFLOAT16_HALVES) << 16 | low).swapaxes(1, 2)
        if rows.dtype == torch.float16 and CONVERTS_FLOAT16:
            return as_format(rows, formats.FLOAT16).swapaxes(1, 2)
        return rows.float().numpy().swapaxes(1, 2)

    def unpack(self, ids: np.ndarray, out: np.ndarray) -> None:
        widen_rows(self.panels, ids, out)

    def prepare(self, x: np.ndarray) -> np.ndarray:
        """Rows as the tile reads them: 32-bit words, held in a float32 array."""
        return x

    def multiply(self, x: np.ndarray, out: np.ndarray) -> None:
        if len(x) == 1:
            matvec(self.panels, self.bias, self.prepare(x), out, thread_count())
            return
        arguments = self.panels, self.bias, stagger(self.prepare(x)), out, thread_count()
        if self.has_wide_tile:
            if suits_wide_tile(len(x), len(self.panels), thread_count()):
                return wide_matmul(*arguments)
            wide_matmul.compile(*arguments)  # while warming up, and not at the first long prompt
        matmul(*arguments)

    def multiply_grouped(
        self, panels: np.ndarray, x: np.ndarray, starts: np.ndarray, out: np.ndarray
    ) -> None:
        grouped_matmul(panels, self.bias, stagger(self.prepare(x)), starts, out, thread_count())


def stagger(x: np.ndarray) -> np.ndarray:
    """Pad rows that would all start in one cache set, so that they do not evict each other."""
    if x.strides[0] % CACHE_WAY:
        return x
    padded = np.empty((len(x), x.shape[1] + CACHE_LINE // x.itemsize), x.dtype)
    copy_columns(x, padded, 0)
    return padded


def without_padding(out: np.ndarray, outputs: int) -> np.ndarray:
    """Drop the columns that only filled the last panel."""
    if out.shape[1] == outputs:
        return out
    trimmed = np.empty((len(out), outputs), np.float32)
    copy_columns(out, trimmed, 0)
    return trimmed


def join_columns(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    out, first = np.empty((len(parts[0]), sum(part.shape[1] for part in parts)), np.float32), 0
    for part in parts:
        copy_columns(part, out, first)
        first += part.shape[1]
    return out


def as_format(panels: Tensor, dtype: np.dtype) -> np.ndarray:
    """The same bytes, with all axes after the second joined."""
    joined = panels.contiguous().view(-1).view(torch.uint8).view(*panels.shape[:2], -1)
    return joined.numpy().view(dtype)


@kernel(serial_below=FEW_ROWS)
def widen_rows(panels: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    for row in prange(len(ids)):
        panel = address(panels[ids[row] // WIDTH])
        for k in range(out.shape[1]):
            out[row, k] = lane(load(panel + k * panels.shape[2]), ids[row] % WIDTH)


@kernel(serial_below=FEW_ROWS)
def copy_columns(source: np.ndarray, out: np.ndarray, first: int) -> None:
    """As many as fit from column `first` on, in a kernel so that a recording repeats it."""
    for row in prange(len(out)):
        target = out[row, first:]
        for column in range(min(source.shape[1], len(target))):
            target[column] = source[row, column]
