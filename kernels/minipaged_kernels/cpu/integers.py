"""The vector type's operations on small integers. A lane is then a *word* of four bytes.

    bit_field(v, first, bits, to)   of each byte, `bits` bits from bit `first` on, moved to bit `to`
    either(v, w)                    bitwise or
    look_up(table, v)               for each byte below 16, that entry of 16 bytes at `table`
    load_bytes(p)                   WIDTH signed bytes, as floats
    load_float16(p)                 WIDTH float16 at any pointer; load_bfloat16(p) likewise
    store_low_bytes(p, v)           the lowest byte of each lane
    swap_pairs(v)                   lanes 0 and 1 change places, as do 2 and 3, and so on

Some instructions sum in 32 bits, and others in 16 (`products.py`). This serves both:

    partial = begin_sums(p, sums)
    partial = multiply_add(p, x, w, partial)    as often as 16 bits have room for
    sums = end_sums(p, partial, sums)
"""

from typing import Any

from numba import types
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from minipaged_kernels.cpu import formats, products
from minipaged_kernels.cpu.llvm import (
    FLOATS,
    INT,
    INTS,
    VECTOR,
    broadcast,
    call,
    emit,
    integers,
    join,
    load_as,
    split,
)
from minipaged_kernels.cpu.target import FEATURES, IS_ARM, WIDTH

EACH_BYTE = 0x01010101


@intrinsic
def bit_field(_: Any, vector: Any, first: Any, bits: Any, to: Any) -> Any:
    def build(b: Any, v: Any, *numbers: Any) -> Any:
        first, bits, to = (broadcast(b, b.trunc(number, INT)) for number in numbers)
        mask = b.mul(b.sub(b.shl(INTS(1), bits), INTS(1)), INTS(EACH_BYTE))
        return b.bitcast(b.shl(b.and_(b.lshr(b.bitcast(v, INTS), first), mask), to), FLOATS)

    return VECTOR(VECTOR, types.int64, types.int64, types.int64), emit(build)


@intrinsic
def either(_: Any, x: Any, y: Any) -> Any:
    def build(b: Any, x: Any, y: Any) -> Any:
        return b.bitcast(b.or_(b.bitcast(x, INTS), b.bitcast(y, INTS)), FLOATS)

    return VECTOR(x, y), emit(build)


def _find_shuffle() -> tuple[str, int] | None:
    """The instruction that looks bytes up in a table of 16, and the bytes that it takes at once."""
    if IS_ARM:
        return "llvm.aarch64.neon.tbl1.v16i8", 16
    if "avx512bw" in FEATURES and WIDTH >= 16:
        return "llvm.x86.avx512.pshuf.b.512", 64
    return ("llvm.x86.avx2.pshuf.b", 32) if "avx2" in FEATURES else None


@intrinsic
def look_up(_: Any, table: Any, vector: Any) -> Any:
    def build(b: Any, pointer: Any, v: Any) -> Any:
        entries, indexes = (
            load_as(b, pointer, integers(8, 16)),
            b.bitcast(v, integers(8, 4 * WIDTH)),
        )
        if shuffle := _find_shuffle():
            name, size = shuffle
            copies = join(b, [entries] * (size // 16))
            found = [call(b, name, copies.type, copies, part) for part in split(b, indexes, size)]
            return b.bitcast(join(b, found), FLOATS)
        result = indexes
        for index in range(16):
            entry = broadcast(b, b.extract_element(entries, INT(index)), 4 * WIDTH)
            result = b.select(b.icmp_unsigned("==", indexes, indexes.type(index)), entry, result)
        return b.bitcast(result, FLOATS)

    return VECTOR(table, vector), emit(build)


@intrinsic
def load_bytes(_: Any, pointer: Any) -> Any:
    return VECTOR(pointer), emit(lambda b, p: b.sitofp(load_as(b, p, integers(8, WIDTH)), FLOATS))


@intrinsic
def load_float16(_: Any, pointer: Any) -> Any:
    return VECTOR(pointer), emit(lambda b, p: formats.read(b, formats.FLOAT16, p, WIDTH))


@intrinsic
def load_bfloat16(_: Any, pointer: Any) -> Any:
    return VECTOR(pointer), emit(lambda b, p: formats.read(b, formats.BFLOAT16, p, WIDTH))


@intrinsic
def store_low_bytes(_: Any, pointer: Any, vector: Any) -> Any:
    def build(b: Any, p: Any, v: Any) -> None:
        kind = integers(8, WIDTH)
        b.store(b.trunc(b.bitcast(v, INTS), kind), b.bitcast(p, kind.as_pointer()), align=1)

    return types.void(pointer, VECTOR), emit(build)


@intrinsic
def swap_pairs(_: Any, vector: Any) -> Any:
    partners = INTS([lane ^ 1 for lane in range(WIDTH)])
    return VECTOR(vector), emit(lambda b, v: b.shuffle_vector(v, v, partners))


@intrinsic
def begin_sums(_: Any, pointer: Any, sums: Any) -> Any:
    product = products.for_format(as_dtype(pointer.dtype))
    return VECTOR(pointer, sums), emit(lambda b, _, sums: FLOATS(None) if product.widen else sums)


@intrinsic
def end_sums(_: Any, pointer: Any, partial: Any, sums: Any) -> Any:
    product = products.for_format(as_dtype(pointer.dtype))

    def build(b: Any, _: Any, partial: Any, sums: Any) -> Any:
        return product.by_register(b, product.widen, partial, sums) if product.widen else partial

    return VECTOR(pointer, partial, sums), emit(build)
