"""A vector type for Numba: WIDTH float32 lanes that live in registers.

Left to itself, a compiler vectorises a sum only if it may reorder it, and does not keep a tile of
sums in registers. So the kernels say it themselves, with the few operations below. Each
`@intrinsic` returns a signature and a function that emits portable LLVM instructions; LLVM picks
AVX2, AVX-512 or NEON for them. The kernels can be read with this list alone:

    address(array), p + n       a pointer to an array's first element; n elements further
    as_bytes(p)                 the same address, counted in bytes; see also element_size(p)
    load(p), store(p, v)        WIDTH lanes; 16-bit numbers widen to float32 on the way
    load((p, q))                half of the lanes from each; (p, q) + n moves both
    narrow(p, x)                one float32, rounded to the format that p points at
    registers(n)                an array of n vectors, which stays in registers
    splat(x)                    x in every lane
    a + b, a - b, a * b, a / b  lane by lane
    fma(a, b, c)                a * b + c in one instruction
    multiply_add(p, a, b, c)    the same, in the format that p points at (`products.py`)
    where_less(a, b, x, y)      x in the lanes where a < b, else y
    lane(v, i), with_lane(...)  read or replace one lane
    sum_lanes(v)                one number from all lanes; so is largest_lane(v)
    power_of_two(n)             2 ** n, for whole n
    prefetch(p)                 start fetching p's cache line, without waiting for it
    stream(p, v)                a store that bypasses the caches, for p at a multiple of WIDTH
    finish_streams()            wait until other threads can see those
    fence()                     no instruction: it stops the compiler from merging loop rounds
    opaque(x)                   no instruction: x, but the compiler cannot know its value

For an int64 that threads share:

    atomic_load(p)              its value
    atomic_add(p, n)            add n in one indivisible step, and return the value before

`integers.py` has a few more, for quantised weights. Nothing checks bounds, and a pointer does not
keep its array alive.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once, unpack_tuple
from numba.extending import intrinsic, overload
from numba.np.numpy_support import as_dtype

from minipaged_kernels.cpu import formats, products
from minipaged_kernels.cpu.llvm import FLOATS, INT, INTS, VECTOR, broadcast, call, emit, join, split
from minipaged_kernels.cpu.target import WIDTH

# For annotations only: Numba infers the types that it compiles.
Vector = Any
Pointer = Any
Pair = Any  # of pointers


@intrinsic
def address(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), emit(lambda b, p, n: b.gep(p, [n]))


@overload(operator.add)
def _add_to_pointer(pointer: Any, count: Any) -> Any:
    def add(pointer: Any, count: Any) -> Any:
        return _advance(pointer, count)

    def add_to_both(pointer: Any, count: Any) -> Any:
        return pointer[0] + count, pointer[1] + count

    if _is_pair(pointer):
        return add_to_both
    return add if isinstance(pointer, types.CPointer) else None


def _is_pair(kind: Any) -> bool:
    return isinstance(kind, types.UniTuple) and isinstance(kind.dtype, types.CPointer)


def _dtype(pointer: Any) -> Any:
    return as_dtype((pointer[0] if _is_pair(pointer) else pointer).dtype)


@intrinsic
def as_bytes(_: Any, pointer: Any) -> Any:
    kind = ir.IntType(8).as_pointer()
    return types.CPointer(types.uint8)(pointer), emit(lambda b, p: b.bitcast(p, kind))


@intrinsic
def element_size(_: Any, pointer: Any) -> Any:
    size = ir.IntType(64)(_dtype(pointer).itemsize)
    return types.int64(pointer), emit(lambda b, p: size)


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    def both(b: Any, pair: Any) -> Any:
        return join(
            b, [formats.read(b, _dtype(pointer), p, WIDTH // 2) for p in unpack_tuple(b, pair)]
        )

    def whole(b: Any, p: Any) -> Any:
        return formats.read(b, _dtype(pointer), p, WIDTH)

    return VECTOR(pointer), emit(both if _is_pair(pointer) else whole)


@intrinsic
def narrow(_: Any, pointer: Any, x: Any) -> Any:
    signature = pointer.dtype(pointer, types.float32)
    return signature, emit(lambda b, p, x: formats.narrow(b, _dtype(pointer), x))


@intrinsic
def multiply_add(_: Any, pointer: Any, x: Any, y: Any, z: Any) -> Any:
    build = products.for_format(_dtype(pointer))
    return VECTOR(pointer, x, y, z), emit(lambda b, p, *operands: build(b, *operands))


def _reduce(combine: Callable[..., Any]) -> Any:
    """Half of the lanes with the other half, until one is left."""

    def build(b: Any, x: Any) -> Any:
        while x.type.count > 1:
            x = combine(b, *split(b, x, x.type.count // 2))
        return b.extract_element(x, INT(0))

    return types.float32(VECTOR), emit(build)


@intrinsic
def sum_lanes(_: Any, x: Any) -> Any:
    return _reduce(ir.IRBuilder.fadd)


@intrinsic
def largest_lane(_: Any, x: Any) -> Any:
    return _reduce(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), y, x))


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def build(b: Any, p: Any, v: Any) -> None:
        b.store(v, b.bitcast(p, FLOATS.as_pointer()), align=1)

    return types.void(pointer, VECTOR), emit(build)


@intrinsic
def stream(_: Any, pointer: Any, vector: Any) -> Any:
    def build(b: Any, p: Any, v: Any) -> None:
        written = b.store(v, b.bitcast(p, FLOATS.as_pointer()), align=min(64, 4 * WIDTH))
        written.set_metadata("nontemporal", b.module.add_metadata([INT(1)]))

    return types.void(pointer, VECTOR), emit(build)


@intrinsic
def finish_streams(_: Any) -> Any:
    def build(b: Any) -> None:
        b.fence("seq_cst")

    return types.void(), emit(build)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    def build(b: Any, p: Any) -> None:
        read, into_l2, data = INT(0), INT(2), INT(1)
        byte = b.bitcast(p, ir.IntType(8).as_pointer())
        call(b, "llvm.prefetch.p0", ir.VoidType(), byte, read, into_l2, data)

    return types.void(pointer), emit(build)


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any) -> Any:
    """It is stack memory, until LLVM unrolls the loops over it and sees only constant indexes."""
    size = count.literal_value
    return types.CPointer(VECTOR)(count), emit(lambda b, _: alloca_once(b, FLOATS, size))


@intrinsic
def fence(_: Any) -> Any:
    def build(b: Any) -> None:
        b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.void(), emit(build)


@intrinsic
def opaque(_: Any, x: Any) -> Any:
    def build(b: Any, x: Any) -> Any:
        return b.asm(ir.FunctionType(x.type, [x.type]), "", "=r,0", [x], side_effect=False)

    return types.unliteral(x)(types.unliteral(x)), emit(build)


@intrinsic
def atomic_load(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), emit(lambda b, p: b.load_atomic(p, "monotonic", align=8))


@intrinsic
def atomic_add(_: Any, pointer: Any, n: Any) -> Any:
    signature = types.int64(pointer, types.int64)
    return signature, emit(lambda b, p, n: b.atomic_rmw("add", p, n, "monotonic"))


@intrinsic
def splat(_: Any, x: Any) -> Any:
    return VECTOR(types.float32), emit(broadcast)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(VECTOR, types.int64), emit(ir.IRBuilder.extract_element)


@intrinsic
def with_lane(_: Any, vector: Any, index: Any, x: Any) -> Any:
    signature = VECTOR(VECTOR, types.int64, types.float32)
    return signature, emit(lambda b, v, i, x: b.insert_element(v, x, i))


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return VECTOR(x, y, z), emit(products.fma)


@intrinsic
def where_less(_: Any, left: Any, right: Any, x: Any, y: Any) -> Any:
    def build(b: Any, left: Any, right: Any, x: Any, y: Any) -> Any:
        return b.select(b.fcmp_ordered("<", left, right), x, y)

    return VECTOR(left, right, x, y), emit(build)


@intrinsic
def power_of_two(_: Any, n: Any) -> Any:
    """Write n, from -126 to 127, into the exponent bits. -127 gives exactly 0."""

    def build(b: Any, n: Any) -> Any:
        # Floats from 2**23 up step by 1, so this sum has n + 127 in its lowest bits.
        bits = b.bitcast(b.fadd(n, FLOATS(2.0**23 + 127)), INTS)
        return b.bitcast(b.shl(bits, INTS(23)), FLOATS)

    return VECTOR(n), emit(build)


def _define_operator(symbol: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    @intrinsic
    def lanewise(_: Any, x: Any, y: Any) -> Any:
        return VECTOR(x, y), emit(instruction)

    @overload(symbol)
    def for_vectors(x: Any, y: Any) -> Any:
        def apply(x: Any, y: Any) -> Any:
            return lanewise(x, y)

        return apply if x == y == VECTOR else None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
