"""Linear layers with int8 products, on the numbers of `quantization.py`.

A 32-bit word holds four neighbouring inputs. One step of a panel is a whole group:

    weights   GROUP_WORDS vectors of words, then the WIDTH scales in bfloat16
    a row     GROUP_WORDS words, then its OFFSET and its SCALE

Where the instruction wants 128 added to each weight, a group's sum gains 128 times the sum of the
row's integers. The tile's sums start from OFFSET, which cancels that.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from minipaged_kernels.cpu import formats, products
from minipaged_kernels.cpu.buffers import Arena
from minipaged_kernels.cpu.jit import FEW_ROWS, inline, kernel
from minipaged_kernels.cpu.lanes import ROUNDER, load_some
from minipaged_kernels.cpu.linear import PackedLinear, as_format
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.tile import OFFSET, ROW_GROUP_WORDS, SCALE
from minipaged_kernels.cpu.vector import (
    Pointer,
    address,
    as_bytes,
    lane,
    largest_lane,
    load_scales,
    splat,
    store_low_bytes,
    sum_lanes,
    where_less,
)
from minipaged_kernels.quantization import (
    GROUP,
    LARGEST,
    SMALLEST_SCALE,
    WEIGHT_SCALE_DTYPE,
    quantize,
)


class Int8Linear(PackedLinear):
    """With the processor's own instruction."""

    format: np.dtype = formats.INT8

    def __init__(self, weight: Tensor, bias: Tensor | None, arena: Arena) -> None:
        self.weight_offset = products.for_format(self.format).weight_offset
        super().__init__(weight, bias, arena)

    def pack(self, rows: Tensor) -> np.ndarray:
        integers, scales = quantize(rows.flatten(0, 1), WEIGHT_SCALE_DTYPE)
        words = (integers.view(torch.uint8) + self.weight_offset).view(torch.int32)
        words = words.unflatten(0, (-1, WIDTH)).permute(0, 2, 3, 1)  # [panels, groups, 8, WIDTH]
        halves = scales.view(len(rows), 2, WIDTH // 2, -1).permute(0, 3, 2, 1)
        return np.concatenate([as_format(part, self.format) for part in (words, halves)], axis=2)

    def prepare(self, x: np.ndarray) -> np.ndarray:
        words = np.empty((len(x), self.panels.shape[1] * ROW_GROUP_WORDS), np.float32)
        quantize_rows(x, self.weight_offset, words)
        return words

    def unpack(self, ids: np.ndarray, out: np.ndarray) -> None:
        dequantize_rows(self.panels, ids, self.weight_offset, out)


class PlainInt8Linear(Int8Linear):
    """With code that any processor runs. The results have the same bits."""

    format = formats.INT8_PLAIN


@kernel(serial_below=2 * FEW_ROWS)
def quantize_rows(x: np.ndarray, weight_offset: int, words: np.ndarray) -> None:
    size = x.shape[1]
    for row in prange(len(x)):
        source, target = address(x[row]), address(words[row])
        for first in range(0, size, GROUP):
            group = target + first // GROUP * ROW_GROUP_WORDS
            _quantize_group(source + first, size - first, weight_offset, group)


@inline
def _quantize_group(x: Pointer, count: int, weight_offset: int, out: Pointer) -> None:
    zero = largest = total = splat(0.0)
    for i in range(0, GROUP, WIDTH):
        part = load_some(x + i, count - i, np.float32(0))
        size = where_less(part, zero, zero - part, part)
        largest = where_less(largest, size, size, largest)
    scale = max(largest_lane(largest) / np.float32(LARGEST), np.float32(SMALLEST_SCALE))
    for i in range(0, GROUP, WIDTH):
        part = load_some(x + i, count - i, np.float32(0))
        rounded = part * splat(np.float32(1) / scale) + splat(ROUNDER)
        store_low_bytes(as_bytes(out) + i, rounded)
        total = total + (rounded - splat(ROUNDER))
    integer_sum = sum_lanes(total)
    if np.isnan(integer_sum):  # an integer cannot be NaN, so the scale passes it on
        integer_sum, scale = np.float32(0), integer_sum
    out[OFFSET] = np.int32(-weight_offset * np.int32(integer_sum)).view(np.float32)
    out[SCALE] = scale


@kernel(serial_below=FEW_ROWS)
def dequantize_rows(
    panels: np.ndarray, ids: np.ndarray, weight_offset: int, out: np.ndarray
) -> None:
    for row in prange(len(ids)):
        panel, column = divmod(ids[row], WIDTH)
        for first in range(0, out.shape[1], GROUP):
            group = address(panels[panel, first // GROUP])
            scale = lane(load_scales(group + GROUP * WIDTH), column)
            for k in range(min(GROUP, out.shape[1] - first)):
                stored = group[(k // 4 * WIDTH + column) * 4 + k % 4]
                out[row, first + k] = np.float32(np.int8(stored - weight_offset)) * scale
