"""The inner loops of the quantised matmul. There are two, around one piece of arithmetic.

The float tile holds sums in registers while the weights go by. That suits many rows with weights
of 8 bits, which are ready as they lie. Fewer bits take work to unpack, so the other loop holds a
step's weights while all the rows go by, and the sums wait in the L1 cache.

Integer sums are exact, and each output adds up its steps in order. So a row's result has the same
bits in either loop, alone or in any batch.
"""

from typing import Any, NamedTuple

import numpy as np

from minipaged_kernels.cpu.buffers import CACHE_LINE
from minipaged_kernels.cpu.integers import begin_sums, end_sums
from minipaged_kernels.cpu.jit import helper, inline
from minipaged_kernels.cpu.lanes import ROUNDER
from minipaged_kernels.cpu.matmul import LOOK_AHEAD
from minipaged_kernels.cpu.quantized_rows import RECORD, SCALE, TERMS
from minipaged_kernels.cpu.steps import (
    VECTOR_BYTES,
    WORDS,
    Layout,
    find_step,
    load_scale,
    load_words,
)
from minipaged_kernels.cpu.target import FEATURES, HAS_FMA, WIDTH
from minipaged_kernels.cpu.tile import TILE_ROWS, Matrix, Upcoming, build_multiply, row_of
from minipaged_kernels.cpu.vector import (
    Pointer,
    as_bytes,
    fence,
    fma,
    load,
    multiply_add,
    opaque,
    prefetch,
    registers,
    splat,
    store,
)

INTEGER_TILE_ROWS = TILE_ROWS // 2  # each row has integer sums as well as float ones
# Only here do the registers have room for all of a step's words, and for what is done with them.
# Elsewhere the words wait in the L1 cache, and a loop over them must not be unrolled, or it spills.
WORDS_FIT_REGISTERS = WIDTH == 32 and "avx512vnni" in FEATURES
# By the weights' bits: how many words of a group can be summed in 16 bits. A word puts two products
# into each sum, so with 5 bits it is four words: 4 * 2 * 31 * 127 < 2 ** 15.
WORDS_IN_16_BITS = {2: 4, 4: 8, 5: 4, 6: 2, 8: 1}


class Operands(NamedTuple):
    """Of one task: some rows, and some panels that are read side by side."""

    records: Pointer  # the first row's, for the first step
    rows: int
    record_stride: int  # from one step to the next
    panel: Pointer  # the first
    streams: int  # panels
    run: int  # panels from one stream to the next
    blocks: int
    block_bytes: int
    layout: Layout


@inline
def _count(rounds: int) -> int:
    return rounds if WORDS_FIT_REGISTERS or rounds <= 2 else opaque(rounds)


def _build_step(height: int, bits: int, groups: int, has_minimums: bool) -> Any:
    at_once, size = WORDS_IN_16_BITS[bits], WORDS // groups

    @inline
    def add_step(
        sums: Pointer, x: Pointer, words: Pointer, scales: Pointer, minimums: Pointer, step: Pointer
    ) -> None:
        """For `height` rows. `words` points at bytes. The dtype of `step` picks the instruction."""
        integers, partial = registers(height), registers(height)
        for group in range(groups):
            for row in range(height):
                integers[row] = splat(ROUNDER if has_minimums else x[row * RECORD + TERMS + group])
            for run in range(_count(size // at_once)):
                first = group * size + run * at_once
                for row in range(height):
                    partial[row] = begin_sums(step, integers[row])
                for word in range(first, first + _count(at_once)):
                    fence()  # two words at once would need more registers than there are
                    weights = load(words + word * VECTOR_BYTES)
                    for row in range(height):
                        inputs = splat(x[row * RECORD + word])
                        partial[row] = multiply_add(step, inputs, weights, partial[row])
                for row in range(height):
                    integers[row] = end_sums(step, partial[row], integers[row])
            for row in range(height):
                record, scale = x + row * RECORD, scales[group]
                # Read as floats, the integers are ROUNDER + their sum, and need no converting.
                if HAS_FMA:  # it rounds once, and a scale has so few bits that the product is exact
                    scaled = fma(integers[row], scale, scale * splat(-ROUNDER))
                else:
                    scaled = (integers[row] - splat(ROUNDER)) * scale
                sums[row] = fma(scaled, splat(record[SCALE]), sums[row])
                if has_minimums:
                    sums[row] = fma(minimums[group], splat(record[TERMS + group]), sums[row])

    return add_step


def _build_rows(height: int, bits: int, groups: int, has_minimums: bool) -> Any:
    add_step = _build_step(height, bits, groups, has_minimums)

    @inline
    def add_rows(
        sums: Pointer, x: Pointer, start: int, stop: int,
        words: Pointer, scales: Pointer, minimums: Pointer, step: Pointer,
    ) -> None:  # fmt: skip
        totals = registers(height)
        for first in range(start, stop, height):
            for row in range(height):
                totals[row] = load(sums + (first + row) * WIDTH)
            add_step(totals, x + first * RECORD, words, scales, minimums, step)
            for row in range(height):
                store(sums + (first + row) * WIDTH, totals[row])

    return add_rows


def build_holding_weights(fewest_bits: int, most_bits: int, groups: int, has_minimums: bool) -> Any:
    """For types of either number of bits. Beside 8, the 4 bits are IQ4's."""
    height = 1 if WORDS_FIT_REGISTERS else INTEGER_TILE_ROWS
    add_tiles, add_rest = (_build_rows(n, most_bits, groups, has_minimums) for n in (height, 1))

    @inline
    def add_rows(
        sums: Pointer, x: Pointer, rows: int, block: Pointer, step: Pointer, layout: Layout
    ) -> None:
        words, scales, minimums = registers(WORDS), registers(groups), registers(groups)
        if layout.bits == most_bits:
            load_words(step, most_bits, False, layout, words)
        else:
            load_words(step, fewest_bits, most_bits == 8, layout, words)
        for group in range(groups):
            scales[group] = load_scale(block, step, layout, 0, group)
            if has_minimums:
                minimums[group] = load_scale(block, step, layout, 1, group)
        tiled, weights = rows - rows % height, (as_bytes(words), scales, minimums, step)
        add_tiles(sums, x, 0, tiled, *weights)
        if height > 1:
            add_rest(sums, x, tiled, rows, *weights)

    @helper
    def multiply(out: Matrix, bias: Pointer, operands: Operands, sums: Pointer) -> None:
        """`sums` is room for [streams, rows, WIDTH]."""
        x, rows, record_stride, panel, streams, run, blocks, block_bytes, layout = operands
        for stream, row in np.ndindex(streams, rows):
            store(sums + (stream * rows + row) * WIDTH, load(bias + stream * run * WIDTH))
            for half in (0, WIDTH // 2):  # or the stores at the end would all wait for memory
                prefetch(row_of(out, row) + stream * run * WIDTH + half)
        ahead = LOOK_AHEAD // streams
        for number in range(blocks):
            for index in range(layout.steps):
                for stream in range(streams):
                    block = panel + (stream * run * blocks + number) * block_bytes
                    step = find_step(block, index, layout)
                    # On Zen 3, one row of 8 bits is a fifth faster if this loop is not unrolled.
                    for line in range(_count(most_bits * VECTOR_BYTES // CACHE_LINE + 2)):
                        prefetch(step + ahead + line * CACHE_LINE)
                    add_rows(sums + stream * rows * WIDTH, x, rows, block, step, layout)
                x = x + record_stride
        for stream, row in np.ndindex(streams, rows):
            total = load(sums + (stream * rows + row) * WIDTH)
            store(row_of(out, row) + stream * run * WIDTH, total)

    return multiply


def _build_steps(height: int) -> Any:
    """The loop of the tile in `tile.py`, for 8 bits, where a block is one step."""
    add_step = _build_step(height, bits=8, groups=1, has_minimums=False)

    @inline
    def add_steps(
        sums: Pointer, x: Matrix, operands: Operands, steps: int, upcoming: Upcoming, spacing: int
    ) -> None:
        (p, _, pace), scales = upcoming, registers(1)
        for k in range(steps):
            for ahead in range(k * pace, (k + 1) * pace, CACHE_LINE):
                prefetch(p + ahead)
            block = operands.panel + k * operands.block_bytes
            step = find_step(block, 0, operands.layout)
            scales[0] = load_scale(block, step, operands.layout, 0, 0)
            add_step(sums, x[0] + k * operands.record_stride, step, scales, scales, step)

    return add_steps


holding_sums = build_multiply(INTEGER_TILE_ROWS, _build_steps)
