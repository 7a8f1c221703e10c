"""GGUF's quantised types, and how to take the bytes of each apart.

They differ in where they put their bits, but all mean the same:

    weight = scale * level + minimum

A weight is stored as a small integer, which stands for a level. A *group* of 16 or 32 neighbours
shares the scale and the minimum. In the K-quants, those are quantised too: a *block* of 256 weights
has one float16 factor, and each of its groups has a small multiplier.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

# IQ4's levels lie closer together near 0, where most weights are.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Scales(NamedTuple):
    """A scale for each group, or a minimum: its block's factor times its own multiplier."""

    factors: ndarray  # float16 [..., 1] for each block. Our int8 packs bfloat16's bits, as uint16
    multipliers: ndarray | None = None  # int8 [..., groups]. None where a block is one group

    def values(self) -> ndarray:
        """Exact: float32 has room for the 11 bits of a factor and the 8 of a multiplier."""
        factors = self.factors.astype(np.float32)
        return factors if self.multipliers is None else factors * self.multipliers


class Blocks(NamedTuple):
    """Any type's blocks, with a byte for each weight. The leading axes are [rows, blocks]."""

    integers: ndarray  # uint8 [..., weights of a block]
    scales: Scales
    minimums: Scales | None = None


class QuantType(NamedTuple):
    name: str
    block: int  # weights
    block_bytes: int
    bits: int  # of a weight's integer
    unpack: Callable[[ndarray], Blocks]  # from uint8 [..., block_bytes]
    zero_point: int = 0  # the integer whose level is 0
    is_iq4: bool = False  # then an integer is an index into IQ4_LEVELS

    @property
    def levels(self) -> ndarray:
        """What each integer stands for."""
        return np.array(IQ4_LEVELS) if self.is_iq4 else np.arange(2**self.bits) - self.zero_point

    def dequantize(self, blocks: Blocks) -> ndarray:
        """Float32 [rows, inputs]."""
        scales = blocks.scales.values()[..., None]
        levels = self.levels.astype(np.float32)[blocks.integers]
        weights = levels.reshape(*scales.shape[:-1], -1) * scales
        if blocks.minimums:
            weights += blocks.minimums.values()[..., None]
        return weights.reshape(len(weights), -1)


def _fields(data: ndarray, *sizes: int) -> list[ndarray]:
    """Cut each block into fields of so many bytes."""
    return np.split(data, np.cumsum(sizes[:-1]), axis=-1)


def _half(field: ndarray) -> ndarray:
    return field.view("<f2")


def _spread(field: ndarray, bits: int, run: int) -> ndarray:
    """Numbers of `bits` bits. Each `run` of bytes holds `run` numbers in its lowest bits, the next
    `run` in the bits above those, and so on."""
    runs = field.reshape(*field.shape[:-1], -1, run)
    parts = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-2).reshape(*field.shape[:-1], -1)


def _q4_0(data: ndarray) -> Blocks:
    factor, low = _fields(data, 2, 16)
    return Blocks(_spread(low, 4, 16), Scales(_half(factor)))


def _q4_1(data: ndarray) -> Blocks:
    factor, minimum, low = _fields(data, 2, 2, 16)
    return Blocks(_spread(low, 4, 16), Scales(_half(factor)), Scales(_half(minimum)))


def _q5_0(data: ndarray) -> Blocks:
    factor, high, low = _fields(data, 2, 4, 16)
    return Blocks(_spread(low, 4, 16) | _spread(high, 1, 1) << 4, Scales(_half(factor)))


def _q5_1(data: ndarray) -> Blocks:
    factor, minimum, high, low = _fields(data, 2, 2, 4, 16)
    integers = _spread(low, 4, 16) | _spread(high, 1, 1) << 4
    return Blocks(integers, Scales(_half(factor)), Scales(_half(minimum)))


def _q8_0(data: ndarray) -> Blocks:
    factor, signed = _fields(data, 2, 32)
    return Blocks(signed + np.uint8(128), Scales(_half(factor)))


def _q2_k(data: ndarray) -> Blocks:
    both, low, factor, minimum = _fields(data, 16, 64, 2, 2)
    scales, minimums = (both & 15).view(np.int8), (both >> 4).view(np.int8)
    return Blocks(
        _spread(low, 2, 32), Scales(_half(factor), scales), Scales(-_half(minimum), minimums)
    )


def _q3_k(data: ndarray) -> Blocks:
    high, low, scales_low, scales_high, factor = _fields(data, 32, 64, 8, 4, 2)
    scales = (_spread(scales_low, 4, 8) | _spread(scales_high, 2, 4) << 4).view(np.int8) - 32
    return Blocks(_spread(low, 2, 32) | _spread(high, 1, 32) << 2, Scales(_half(factor), scales))


def _k_scales(head: ndarray) -> tuple[Scales, Scales]:
    """Of Q4_K and Q5_K: 8 + 8 multipliers of 6 bits. The last four of each keep their top two bits
    above the first four."""
    factor, minimum, first_scales, first_minimums, rest = _fields(head, 2, 2, 4, 4, 4)
    scales, minimums = (
        np.concatenate([first & 63, first >> 6 << 4 | low], axis=-1).view(np.int8)
        for first, low in [(first_scales, rest & 15), (first_minimums, rest >> 4)]
    )
    return Scales(_half(factor), scales), Scales(-_half(minimum), minimums)


def _q4_k(data: ndarray) -> Blocks:
    head, low = _fields(data, 16, 128)
    return Blocks(_spread(low, 4, 32), *_k_scales(head))


def _q5_k(data: ndarray) -> Blocks:
    head, high, low = _fields(data, 16, 32, 128)
    return Blocks(_spread(low, 4, 32) | _spread(high, 1, 32) << 4, *_k_scales(head))


def _q6_k(data: ndarray) -> Blocks:
    low, high, scales, factor = _fields(data, 128, 64, 16, 2)
    integers = _spread(low, 4, 64) | _spread(high, 2, 32) << 4
    return Blocks(integers, Scales(_half(factor), scales.view(np.int8)))


def _iq4_xs(data: ndarray) -> Blocks:
    factor, scales_high, scales_low, low = _fields(data, 2, 2, 4, 128)
    scales = (_spread(scales_low, 4, 1) | _spread(scales_high, 2, 1) << 4).view(np.int8) - 32
    return Blocks(_spread(low, 4, 16), Scales(_half(factor), scales))


QUANT_TYPES = {
    each.name: each
    for each in [
        QuantType("Q4_0", 32, 18, 4, _q4_0, zero_point=8),
        QuantType("Q4_1", 32, 20, 4, _q4_1),
        QuantType("Q5_0", 32, 22, 5, _q5_0, zero_point=16),
        QuantType("Q5_1", 32, 24, 5, _q5_1),
        QuantType("Q8_0", 32, 34, 8, _q8_0, zero_point=128),
        QuantType("Q2_K", 256, 84, 2, _q2_k),
        QuantType("Q3_K", 256, 110, 3, _q3_k, zero_point=4),
        QuantType("Q4_K", 256, 144, 4, _q4_k),
        QuantType("Q5_K", 256, 176, 5, _q5_k),
        QuantType("Q6_K", 256, 210, 6, _q6_k, zero_point=32),
        QuantType("IQ4_NL", 32, 18, 4, _q4_0, is_iq4=True),
        QuantType("IQ4_XS", 256, 136, 4, _iq4_xs, is_iq4=True),
    ]
}
