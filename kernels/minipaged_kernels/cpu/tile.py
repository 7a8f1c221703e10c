"""The register tile: the one inner loop behind the matmul and both halves of attention.

A load costs as much as a multiply-add, so each loaded vector has to be used several times. The
tile keeps several rows of sums in registers, and every vector of `b` serves them all.

Every sum runs over k in order, whatever the number of rows. So a row's result has the same bits
alone or in any batch.
"""

from typing import Any

import numpy as np

from minipaged_kernels.cpu.jit import inline
from minipaged_kernels.cpu.vector import (
    WIDTH,
    Pair,
    Pointer,
    address,
    fence,
    fma,
    load,
    prefetch,
    registers,
    splat,
    store,
)

TILE_ROWS = 12 if WIDTH == 32 else 6  # AVX-512 has twice the registers

Matrix = tuple[Pointer, int]  # the top left element, and the distance from one row to the next


@inline
def multiply(
    out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, upcoming: Pair
) -> None:
    """out[rows, WIDTH] = start[rows, WIDTH] + a[rows, depth] @ b[depth, WIDTH].

    Meanwhile, as many elements as `b` has are fetched for a later call, half from each pointer of
    `upcoming`: memory delivers two streams faster than one. Each tile fetches its share, so that
    memory works for as long as the arithmetic does.
    """
    tiles, pace = 1, WIDTH // 2
    if rows > TILE_ROWS:
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        pace = (pace + tiles - 1) // tiles
    first = 0
    for tile in range(tiles):
        # Seven rows go as 3 + 4, not 6 + 1: with one sum, each multiply-add waits for the last.
        stop = rows if tile == tiles - 1 else rows * (tile + 1) // tiles
        operands = _from(out, first), _from(start, first), _from(a, first), b, depth
        _tile(stop - first, *operands, upcoming + tile * depth * pace, pace)
        first = stop


@inline
def _nothing(*arguments: Any) -> None:
    """A tile of no rows."""


def _build_tile(height: int) -> Any:
    """Sums stay in registers only if their number is a constant, so each height has its build."""
    shorter = _build_tile(height - 1) if height > 1 else _nothing

    @inline
    def tile(
        rows: int, out: Matrix, start: Matrix, a: Matrix, b: Matrix, depth: int,
        upcoming: Pair, pace: int,
    ) -> None:  # fmt: skip
        if rows < height:
            return shorter(rows, out, start, a, b, depth, upcoming, pace)
        sums = registers(height)
        for row in range(height):
            sums[row] = load(_at(start, row))
        for k in range(depth):
            fence()  # two rounds at once would need more registers than there are
            for stream in upcoming:
                prefetch(stream + k * pace)
            shared = load(_at(b, k))
            for row in range(height):
                sums[row] = fma(splat(_at(a, row)[k]), shared, sums[row])
        for row in range(height):
            store(_at(out, row), sums[row])

    return tile


_tile = _build_tile(TILE_ROWS)


@inline
def halves(start: Pointer, count: int) -> Pair:
    return start, start + count // 2


@inline
def matrix(array: np.ndarray) -> Matrix:
    return address(array), array.shape[1]


@inline
def shifted(whole: Matrix, columns: int) -> Matrix:
    return whole[0] + columns, whole[1]


@inline
def _from(whole: Matrix, row: int) -> Matrix:
    return _at(whole, row), whole[1]


@inline
def _at(whole: Matrix, row: int) -> Pointer:
    corner, stride = whole
    return corner + row * stride
