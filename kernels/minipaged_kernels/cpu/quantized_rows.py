"""Rounding activations to int8, as `quantization.py` does, into what the quantised matmul reads.

For each step and row there is a *record*: WORDS words, their SCALE, and a term for each group of
the weights in that step. With S for the sum of the row's integers in the group, the term is

    for weights with a minimum      S * SCALE, by which the minimum is multiplied
    for weights with a zero point   -S * zero point, from which the integer sum starts

Such a start is stored as the float ROUNDER + start. Floats within 2 ** 22 of ROUNDER step by 1, so
adding integers to its bits adds them to its value. No step's sum comes near that limit.
"""

import numpy as np
from numba import prange

from minipaged_kernels.cpu.integers import store_low_bytes, swap_pairs
from minipaged_kernels.cpu.jit import FEW_ROWS, inline, kernel
from minipaged_kernels.cpu.lanes import ROUNDER, load_some
from minipaged_kernels.cpu.steps import WORDS, read_layout
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import (
    Pointer,
    Vector,
    address,
    as_bytes,
    largest_lane,
    load,
    splat,
    sum_lanes,
    where_less,
)
from minipaged_kernels.quantization import GROUP, LARGEST, SMALLEST_SCALE

SCALE, TERMS = WORDS, WORDS + 1
RECORD = TERMS + 2

_IN_FIRST_HALF = np.repeat(np.array([1, 0], np.float32), GROUP // 2)


@kernel(serial_below=2 * FEW_ROWS)
def quantize_rows(
    x: np.ndarray,
    fields: np.ndarray,  # of the weights' Layout
    limits_pairs: bool,
    records: np.ndarray,  # [steps, rows, RECORD]
) -> None:
    rows, size = x.shape
    for row in prange(rows):
        source, target = address(x[row]), address(records[0, row])
        for first in range(0, size, GROUP):
            record = target + first // GROUP * rows * RECORD
            _quantize_step(source + first, size - first, fields, limits_pairs, record)


@inline
def _quantize_step(
    x: Pointer, count: int, fields: np.ndarray, limits_pairs: bool, record: Pointer
) -> None:
    layout = read_layout(fields)
    largest = total = first_half = splat(0.0)
    for i in range(0, GROUP, WIDTH):
        part = load_some(x + i, count - i, np.float32(0))
        largest = _larger_size(largest, part)
        if limits_pairs:
            largest = _larger_size(largest, part + swap_pairs(part))
    scale = max(largest_lane(largest) / np.float32(LARGEST), np.float32(SMALLEST_SCALE))
    for i in range(0, GROUP, WIDTH):
        part = load_some(x + i, count - i, np.float32(0))
        rounded = part * splat(np.float32(1) / scale) + splat(ROUNDER)
        store_low_bytes(as_bytes(record) + i, rounded)
        total = total + (rounded - splat(ROUNDER))
        first_half = first_half + (rounded - splat(ROUNDER)) * load(address(_IN_FIRST_HALF) + i)
    whole = sum_lanes(total)
    first = sum_lanes(first_half) if layout.groups == 2 else whole
    record[SCALE] = whole if np.isnan(whole) else scale  # an integer cannot pass a NaN on
    for group, integer_sum in enumerate((first, whole - first)):
        start = np.float32(ROUNDER) - np.float32(layout.zero_point) * integer_sum
        record[TERMS + group] = integer_sum * scale if layout.kinds == 2 else start


@inline
def _larger_size(largest: Vector, x: Vector) -> Vector:
    size = where_less(x, splat(0.0), splat(0.0) - x, x)
    return where_less(largest, size, size, largest)
