"""The ways in which weights and K/V are stored, and how each is loaded.

NumPy has no bfloat16 and Numba no float16, so integer dtypes stand for the formats. Numba compiles
a kernel once for each dtype that it meets, so an array's dtype is all that selects the code.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from minipaged_kernels.cpu.llvm import INT, floats, integers, join, load_as
from minipaged_kernels.cpu.target import CONVERTS_FLOAT16, WIDTH

# These widen to float32, exactly, as they are loaded.
FLOAT16 = np.dtype(np.int16)
BFLOAT16 = np.dtype(np.uint16)
BFLOAT16_HALVES = np.dtype(np.uint32)  # word j has lanes j and j + WIDTH / 2, which widens faster

# These stay as they are. A lane is a 32-bit word of neighbouring inputs, for `products.py`.
BFLOAT16_PAIRS = np.dtype(np.int32)
INT8 = np.dtype(np.uint8)  # multiplied by the processor's own instruction
INT8_PLAIN = np.dtype(np.int8)  # multiplied by code that any processor runs

LARGEST_FLOAT16 = 65504.0


def read(b: Any, dtype: np.dtype, pointer: Any, lanes: int) -> Any:
    if dtype == FLOAT16 and not CONVERTS_FLOAT16:  # right for any finite number
        words = b.sext(load_as(b, pointer, integers(16, lanes)), integers(32, lanes))
        moved = b.and_(b.shl(words, words.type(13)), words.type(~0x70000000))
        return b.fmul(b.bitcast(moved, floats(lanes)), floats(lanes)(2.0 ** (127 - 15)))
    if dtype == FLOAT16:
        return b.fpext(load_as(b, pointer, ir.VectorType(ir.HalfType(), lanes)), floats(lanes))
    if dtype == BFLOAT16:  # it is the top half of a float32
        words = b.zext(load_as(b, pointer, integers(16, lanes)), integers(32, lanes))
        return b.bitcast(b.shl(words, words.type(16)), floats(lanes))
    if dtype == BFLOAT16_HALVES:
        return join(b, widen_halves(b, load_as(b, pointer, integers(32, WIDTH // 2))))
    return load_as(b, pointer, floats(lanes))


def widen_halves(b: Any, words: Any) -> list[Any]:
    """The bfloat16 in the low half of each word, and the one in the high half."""
    halves = b.shl(words, words.type(16)), b.and_(words, words.type(-0x10000))
    return [b.bitcast(half, floats(words.type.count)) for half in halves]


def narrow(b: Any, dtype: np.dtype, x: Any) -> Any:
    """Round one float32 to the nearest number of a format. A tie goes to the even one."""
    short = ir.IntType(16)
    if dtype == FLOAT16:
        # An infinite key or value would make attention NaN, so the largest number stands in.
        for sign, beyond in ((1, ">"), (-1, "<")):
            limit = x.type(sign * LARGEST_FLOAT16)
            x = b.select(b.fcmp_ordered(beyond, x, limit), limit, x)
        return b.bitcast(b.fptrunc(x, ir.HalfType()), short)
    if dtype == BFLOAT16:
        bits = b.bitcast(x, INT)
        is_odd = b.and_(b.lshr(bits, INT(16)), INT(1))
        rounded = b.lshr(b.add(bits, b.add(is_odd, INT(0x7FFF))), INT(16))
        return b.trunc(b.select(b.fcmp_unordered("uno", x, x), INT(0x7FC0), rounded), short)
    return x
