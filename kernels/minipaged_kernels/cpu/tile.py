"""The register tile: the one inner loop behind every matmul and both halves of attention.

A load costs as much as a multiply-add, so each loaded vector has to be used several times. The
tile keeps several rows of sums in registers, and every vector of `b` serves them all. The dtype of
`b` says how it is loaded and multiplied (`formats.py`); `a` is always read 32 bits at a time.

Every sum runs over k in order, whatever the number of rows. So a row's result has the same bits
alone or in any batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from minipaged_kernels.cpu.buffers import CACHE_LINE
from minipaged_kernels.cpu.jit import inline
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import (
    Pointer,
    address,
    element_size,
    fence,
    fma,
    from_integers,
    load,
    load_scales,
    multiply_add,
    prefetch,
    registers,
    splat,
    store,
)
from minipaged_kernels.quantization import GROUP

TILE_ROWS = 12 if WIDTH == 32 else 6  # AVX-512 has twice the registers

# In int8, a step along k is a whole group. A row of `a` has its words, then these two.
GROUP_WORDS = GROUP // 4
OFFSET, SCALE = GROUP_WORDS, GROUP_WORDS + 1
ROW_GROUP_WORDS = GROUP_WORDS + 2

Matrix = tuple[Pointer, int]  # the top left element, and the distance from one row to the next
Upcoming = tuple[Pointer, Pointer, int]  # two runs of bytes to prefetch, and the bytes in a step

# Sums stay in registers only if their number is a constant, so each height has its own build. This
# makes a height's loop, `add(sums, a, b, depth, upcoming, spacing)`.
BuildLoop = Callable[[int], Any]


def build_products(height: int, side_by_side: bool = False, prefetches: bool = True) -> Any:
    """With `side_by_side`, each row has its own `b`, `spacing` elements after the last one's."""

    @inline
    def add_products(
        sums: Pointer, a: Matrix, b: Matrix, depth: int, upcoming: Upcoming, spacing: int
    ) -> None:
        p, q, pace = upcoming
        for k in range(depth):
            fence()  # two rounds at once would need more registers than there are
            for row in range(height):
                if row == 0 or side_by_side:
                    weights = load(_at(b, k) + row * spacing)
                    if prefetches:
                        ahead = k * pace + row * spacing * element_size(b[0])
                        prefetch(p + ahead)
                        prefetch(q + ahead)
                sums[row] = multiply_add(b[0], splat(_at(a, row)[k]), weights, sums[row])

    return add_products


def build_groups(height: int, side_by_side: bool = False) -> Any:
    """For int8: sum each group's products as integers, then scale them into `sums`."""
    add_products = build_products(height, side_by_side, prefetches=False)

    @inline
    def add_groups(
        sums: Pointer, a: Matrix, b: Matrix, groups: int, upcoming: Upcoming, spacing: int
    ) -> None:
        p, q, pace = upcoming
        words = b[1] // (4 * WIDTH)  # GROUP_WORDS. A constant would be unrolled, and would spill.
        integers = registers(height)
        for k in range(groups):
            for ahead in range(k * pace, (k + 1) * pace, CACHE_LINE):
                for row in range(height if side_by_side else 1):
                    prefetch(p + ahead + row * spacing)
                    prefetch(q + ahead + row * spacing)
            x, w = shifted(a, k * ROW_GROUP_WORDS), _at(b, k)
            for row in range(height):
                integers[row] = splat(_at(x, row)[OFFSET])
            add_products(integers, x, (w, np.int64(4 * WIDTH)), words, upcoming, spacing)
            for row in range(height):
                if row == 0 or side_by_side:
                    scales = load_scales(w + GROUP * WIDTH + row * spacing)
                both = scales * splat(_at(x, row)[SCALE])
                sums[row] = fma(from_integers(integers[row]), both, sums[row])

    return add_groups


def build_tile(height: int, build_loop: BuildLoop) -> Any:
    shorter = build_tile(height - 1, build_loop) if height > 1 else _nothing
    add = build_loop(height)

    @inline
    def tile(
        out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int,
        upcoming: Upcoming, spacing: int,
    ) -> None:  # fmt: skip
        """out[rows, WIDTH] = start[rows, WIDTH] + a[rows, depth] @ b[depth, WIDTH]."""
        if rows < height:
            return shorter(out, start, a, b, rows, depth, upcoming, spacing)
        sums = registers(height)
        for row in range(height):
            sums[row] = load(_at(start, row))
        add(sums, a, b, depth, upcoming, spacing)
        for row in range(height):
            store(_at(out, row), sums[row])

    return tile


@inline
def _nothing(*arguments: Any) -> None:
    """A tile of no rows."""


def build_multiply(height: int, build_loop: BuildLoop) -> Any:
    tile = build_tile(height, build_loop)

    @inline
    def multiply(
        out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, upcoming: Upcoming
    ) -> None:
        """The tile, for any number of rows.

        Each tile prefetches its share, so that memory works for as long as the arithmetic does.
        """
        p, q, pace = upcoming
        tiles = 1
        if rows > height:
            tiles = (rows + height - 1) // height
            pace = (pace + tiles - 1) // tiles
        first = 0
        for index in range(tiles):
            # Seven rows go as 3 + 4, not 6 + 1: with one sum, each multiply-add waits for the last.
            stop = rows if index == tiles - 1 else rows * (index + 1) // tiles
            operands = from_row(out, first), from_row(start, first), from_row(a, first), b
            share = p + index * depth * pace, q + index * depth * pace, pace
            tile(*operands, stop - first, depth, share, np.int64(0))
            first = stop

    return multiply


multiply = build_multiply(TILE_ROWS, build_products)


@inline
def matrix(array: np.ndarray) -> Matrix:
    return address(array), array.shape[1]


@inline
def shifted(whole: Matrix, columns: int) -> Matrix:
    return whole[0] + columns, whole[1]


@inline
def from_row(whole: Matrix, row: int) -> Matrix:
    return _at(whole, row), whole[1]


@inline
def _at(whole: Matrix, row: int) -> Pointer:
    corner, stride = whole
    return corner + row * stride
