"""The register tile: the one inner loop behind every matmul of floats and both halves of attention.

A load costs as much as a multiply-add, so each loaded vector has to be used several times. The
tile keeps several rows of sums in registers, and every vector of `b` serves them all. The dtype of
`b` says how it is loaded and multiplied (`formats.py`); `a` is always read 32 bits at a time.

Every sum runs over k in order, whatever the number of rows. So a row's result has the same bits
alone or in any batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from minipaged_kernels.cpu.jit import inline
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import (
    Pointer,
    address,
    element_size,
    fence,
    fma,
    load,
    multiply_add,
    prefetch,
    registers,
    splat,
    store,
)

TILE_ROWS = 12 if WIDTH == 32 else 6  # AVX-512 has twice the registers
# There, many rows run faster on a tile of half the height and twice the width. It loads 10 vectors
# for its 24 multiply-adds, where the usual one loads 14.
HAS_WIDE_TILE = WIDTH == 32

Matrix = tuple[Pointer, int]  # the top left element, and the distance from one row to the next
Upcoming = tuple[Pointer, Pointer, int]  # two runs of bytes to prefetch, and the bytes in a step

# Sums stay in registers only if their number is a constant, so each height has its own build. This
# makes a height's loop, `add(sums, a, b, depth, upcoming, spacing)`.
BuildLoop = Callable[[int], Any]


def build_products(height: int, side_by_side: bool = False) -> Any:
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
                    weights = load(row_of(b, k) + row * spacing)
                    ahead = k * pace + row * spacing * element_size(b[0])
                    prefetch(p + ahead)
                    prefetch(q + ahead)
                sums[row] = multiply_add(b[0], splat(row_of(a, row)[k]), weights, sums[row])

    return add_products


def build_wide_products(height: int) -> Any:
    """For two vectors of sums a row. `b` is a pointer for each, and the distance between rows."""

    @inline
    def add_products(
        sums: Pointer, a: Matrix, b: Any, depth: int, upcoming: Upcoming, spacing: int
    ) -> None:
        for k in range(depth):
            fence()
            left, right = load(b[0] + k * b[2]), load(b[1] + k * b[2])
            prefetch(upcoming[0] + k * upcoming[2])
            for row in range(height):
                x = splat(row_of(a, row)[k])
                sums[2 * row] = fma(x, left, sums[2 * row])
                sums[2 * row + 1] = fma(x, right, sums[2 * row + 1])

    return add_products


def build_tile(height: int, build_loop: BuildLoop, vectors: int = 1) -> Any:
    """Each row has so many `vectors` of sums, and the tile is that many times WIDTH wide."""
    shorter = build_tile(height - 1, build_loop, vectors) if height > 1 else _nothing
    add, size = build_loop(height), height * vectors

    @inline
    def tile(
        out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int,
        upcoming: Upcoming, spacing: int,
    ) -> None:  # fmt: skip
        """out[rows, WIDTH] = start[rows, WIDTH] + a[rows, depth] @ b[depth, WIDTH]."""
        if rows < height:
            return shorter(out, start, a, b, rows, depth, upcoming, spacing)
        sums = registers(size)
        for i in range(size):
            sums[i] = load(row_of(start, i // vectors) + i % vectors * WIDTH)
        add(sums, a, b, depth, upcoming, spacing)
        for i in range(size):
            store(row_of(out, i // vectors) + i % vectors * WIDTH, sums[i])

    return tile


@inline
def _nothing(*arguments: Any) -> None:
    """A tile of no rows."""


def build_multiply(height: int, build_loop: BuildLoop, vectors: int = 1) -> Any:
    tile = build_tile(height, build_loop, vectors)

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
multiply_wide = build_multiply(TILE_ROWS // 2, build_wide_products, vectors=2)


@inline
def matrix(array: np.ndarray) -> Matrix:
    return address(array), array.shape[1]


@inline
def shifted(whole: Matrix, columns: int) -> Matrix:
    return whole[0] + columns, whole[1]


@inline
def from_row(whole: Matrix, row: int) -> Matrix:
    return row_of(whole, row), whole[1]


@inline
def row_of(whole: Matrix, row: int) -> Pointer:
    corner, stride = whole
    return corner + row * stride
