"""The register tile: the one inner loop behind the matmul and both halves of attention.

A load costs as much as a multiply-add, so each loaded vector has to be used several times. The
tile keeps six rows of sums in registers, and every vector of `b` serves all six.

Every sum runs over k in order, whatever the number of rows. So a row's result has the same bits
alone or in any batch.
"""

import numpy as np

from minipaged_kernels.cpu.jit import inline
from minipaged_kernels.cpu.vector import WIDTH, Pointer, address, fma, load, prefetch, splat, store

TILE_ROWS = 6
SIDE_BY_SIDE = 4  # panels, for a lone row
LOOK_AHEAD = 16  # vectors

Matrix = tuple[Pointer, int]  # the top left element, and the distance from one row to the next


@inline
def multiply(
    out: Matrix, start: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, upcoming: Pointer
) -> None:
    """out[rows, WIDTH] = start[rows, WIDTH] + a[rows, depth] @ b[depth, WIDTH].

    Meanwhile, as many elements as `b` has are fetched from `upcoming`, for a later call. Each tile
    fetches its share, so that memory works for as long as the arithmetic does.
    """
    row, pace = 0, WIDTH
    if rows > TILE_ROWS:
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        pace = (WIDTH + tiles - 1) // tiles
    while row < rows:
        # Seven rows go as 4 + 3, not 6 + 1: a lone sum spends its time waiting for itself.
        left = rows - row
        height = left if left <= TILE_ROWS else min(TILE_ROWS, (left + 1) // 2)
        operands = (_from(out, row), _from(start, row), _from(a, row), b, depth, (upcoming, pace))
        # Given a constant height, the compiler builds a loop with the `if`s of `_tile` removed.
        if height == 6:
            _tile(6, *operands)
        elif height == 5:
            _tile(5, *operands)
        elif height == 4:
            _tile(4, *operands)
        elif height == 3:
            _tile(3, *operands)
        elif height == 2:
            _tile(2, *operands)
        else:
            _tile(1, *operands)
        row += height
        upcoming = upcoming + depth * pace


@inline
def multiply_lone_row(out: Pointer, start: Pointer, a: Pointer, b: Pointer, depth: int) -> None:
    """The tile turned on its side: one row, against the four [depth, WIDTH] panels at `b`.

    One sum would spend its time waiting for itself. Four do not, and memory also delivers four
    streams faster than one.
    """
    panel = depth * WIDTH
    sum0, sum1 = load(start), load(start + WIDTH)
    sum2, sum3 = load(start + 2 * WIDTH), load(start + 3 * WIDTH)
    for k in range(depth):
        # Near its end, each stream looks ahead into its panel of the next four.
        ahead = b + (k + LOOK_AHEAD) * WIDTH + (3 * panel if k + LOOK_AHEAD >= depth else 0)
        for stream in range(SIDE_BY_SIDE):
            prefetch(ahead + stream * panel)
        shared, here = splat(a[k]), b + k * WIDTH
        sum0 = fma(shared, load(here), sum0)
        sum1 = fma(shared, load(here + panel), sum1)
        sum2 = fma(shared, load(here + 2 * panel), sum2)
        sum3 = fma(shared, load(here + 3 * panel), sum3)
    sums = (sum0, sum1, sum2, sum3)
    for stream in range(SIDE_BY_SIDE):
        store(out + stream * WIDTH, sums[stream])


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


@inline
def _tile(
    height: int, out: Matrix, start: Matrix, a: Matrix, b: Matrix, depth: int, upcoming: Matrix
) -> None:
    # Six variables rather than an array: only variables can live in registers.
    sum0 = load(_at(start, 0))
    sum1 = load(_at(start, 1)) if height > 1 else sum0
    sum2 = load(_at(start, 2)) if height > 2 else sum0
    sum3 = load(_at(start, 3)) if height > 3 else sum0
    sum4 = load(_at(start, 4)) if height > 4 else sum0
    sum5 = load(_at(start, 5)) if height > 5 else sum0
    for k in range(depth):
        prefetch(_at(upcoming, k))
        shared = load(_at(b, k))
        sum0 = fma(splat(_at(a, 0)[k]), shared, sum0)
        sum1 = fma(splat(_at(a, 1)[k]), shared, sum1) if height > 1 else sum1
        sum2 = fma(splat(_at(a, 2)[k]), shared, sum2) if height > 2 else sum2
        sum3 = fma(splat(_at(a, 3)[k]), shared, sum3) if height > 3 else sum3
        sum4 = fma(splat(_at(a, 4)[k]), shared, sum4) if height > 4 else sum4
        sum5 = fma(splat(_at(a, 5)[k]), shared, sum5) if height > 5 else sum5
    sums = (sum0, sum1, sum2, sum3, sum4, sum5)
    for row in range(height):
        store(_at(out, row), sums[row])
