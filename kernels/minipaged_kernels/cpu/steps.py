"""How a quantised matrix lies in its panels. One layout serves int8 and every type of GGUF.

A panel has WIDTH outputs, side by side in the lanes. Along the inputs it is a row of blocks:

    block   the scales' factors, the minimums' factors, then its steps
    step    GROUP inputs: the integers, the scales' multipliers, the minimums' multipliers

A type leaves out what it does not have. The integers of a step are WORDS vectors, with four
neighbouring inputs in each lane. They are stored in `bits` vectors, as *planes* of 1, 2, 4 or 8
bits: in a plane of 4 bits, words 0 to 3 are the low nibbles of four vectors, and 4 to 7 the high.
"""

from typing import NamedTuple

import numpy as np

from minipaged_kernels.cpu.integers import (
    EACH_BYTE,
    bit_field,
    either,
    load_bfloat16,
    load_bytes,
    load_float16,
    look_up,
)
from minipaged_kernels.cpu.jit import inline
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import Pointer, Vector, address, load
from minipaged_kernels.gguf_types import IQ4_LEVELS, Blocks
from minipaged_kernels.quantization import GROUP

WORDS = GROUP // 4
VECTOR_BYTES = 4 * WIDTH
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # the lowest bits first

_IQ4_BYTES = np.add(IQ4_LEVELS, [[0], [128]]).astype(np.uint8)  # signed, and unsigned


class Layout(NamedTuple):
    """The kernels read it as they run, so one compilation serves all types."""

    bits: int
    zero_point: int  # the unpacked byte whose level is 0
    is_iq4: int
    groups: int  # in a step: 2 where 16 weights share a scale
    kinds: int  # of factors and of multipliers: 2 where there are minimums
    has_multipliers: int
    has_bfloat16_factors: int  # if not, float16
    steps: int  # in a block
    step_bytes: int


def find_layout(blocks: Blocks, bits: int, zero_point: int, is_iq4: bool) -> Layout:
    integers, (factors, multipliers), minimums = blocks
    steps, kinds = integers.shape[-1] // GROUP, 2 if minimums else 1
    each = 0 if multipliers is None else multipliers.shape[-1] // steps
    return Layout(
        bits,
        zero_point,
        is_iq4,
        groups=max(1, each),
        kinds=kinds,
        has_multipliers=each > 0,
        has_bfloat16_factors=factors.dtype != np.float16,
        steps=steps,
        step_bytes=bits * VECTOR_BYTES + kinds * each * WIDTH,
    )


@inline
def read_layout(f: np.ndarray) -> Layout:
    """A kernel takes the fields as an array: a tuple would cost microseconds at every call."""
    return Layout(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8])


def pack(blocks: Blocks, layout: Layout) -> np.ndarray:
    """From the rows of whole panels to uint8 [panels, blocks, a block's bytes]."""
    panels, count = len(blocks.integers) // WIDTH, blocks.integers.shape[1]

    def across_lanes(array: np.ndarray, *axes: int) -> np.ndarray:
        """[rows, blocks, ...] -> the bytes of [panels, blocks, *axes, what is left, WIDTH]."""
        by_lane = np.ascontiguousarray(array.reshape(panels, WIDTH, -1).swapaxes(1, 2))
        return by_lane.view(np.uint8).reshape(panels, count, *axes, -1)

    # [panels, blocks, steps, WORDS, WIDTH]
    words = across_lanes(blocks.integers.view(np.uint32), layout.steps, WORDS).view(np.uint32)
    step, lowest = [], 0
    for bits in PLANES[layout.bits]:
        fields = words >> lowest & (2**bits - 1) * EACH_BYTE
        firsts = range(0, WORDS, bits)
        plane = sum(fields[..., first : first + bits, :] << first for first in firsts)
        step.append(np.reshape(plane, (panels, count, layout.steps, -1)).view(np.uint8))
        lowest += bits
    kinds = [blocks.scales, blocks.minimums] if blocks.minimums else [blocks.scales]
    step += [across_lanes(each, layout.steps) for _, each in kinds if each is not None]
    steps = np.concatenate(step, axis=-1).reshape(panels, count, -1)
    return np.concatenate([*(across_lanes(each.factors) for each in kinds), steps], axis=-1)


@inline
def find_step(block: Pointer, index: int, layout: Layout) -> Pointer:
    return block + layout.kinds * 2 * WIDTH + index * layout.step_bytes


@inline
def load_words(step: Pointer, bits: int, is_iq4: bool, layout: Layout, words: Pointer) -> None:
    """With a byte for each weight. It is quick where `bits` and `is_iq4` are constants."""
    low_bits = 8 if bits == 8 else 4 if bits >= 4 else 2
    for word in range(WORDS):
        words[word] = _from_plane(step, low_bits, word, 0)
        if bits > low_bits:
            high = _from_plane(step + low_bits * VECTOR_BYTES, bits - low_bits, word, low_bits)
            words[word] = either(words[word], high)
        if is_iq4:
            levels = address(_IQ4_BYTES) + (len(IQ4_LEVELS) if layout.zero_point else 0)
            words[word] = look_up(levels, words[word])


@inline
def _from_plane(plane: Pointer, bits: int, word: int, to: int) -> Vector:
    return bit_field(load(plane + word % bits * VECTOR_BYTES), word // bits * bits, bits, to)


@inline
def load_scale(block: Pointer, step: Pointer, layout: Layout, kind: int, group: int) -> Vector:
    """Of one group in the step: its scale if `kind` is 0, and its minimum if 1."""
    if layout.has_bfloat16_factors:
        return load_bfloat16(block)
    factor = load_float16(block + kind * 2 * WIDTH)
    if not layout.has_multipliers:
        return factor
    multipliers = step + layout.bits * VECTOR_BYTES
    return factor * load_bytes(multipliers + (kind * layout.groups + group) * WIDTH)
