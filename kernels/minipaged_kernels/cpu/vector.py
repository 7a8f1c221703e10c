"""A vector type for Numba: WIDTH float32 lanes that live in registers.

Left to itself, a compiler vectorises a sum only if it may reorder it, and does not keep a tile of
sums in registers. So the kernels say it themselves, with the few operations below. Each
`@intrinsic` returns a signature and a function that emits portable LLVM instructions; LLVM picks
AVX2, AVX-512 or NEON for them. This is the only file that uses LLVM, and the kernels can be
read without it:

    address(array), p + n       a pointer to an array's first element; n elements further
    load(p), store(p, v)        WIDTH elements; 16-bit weights widen to float32 on the way
    load((p, q))                half of the lanes from each, in float32; (p, q) + n moves both
    registers(n)                an array of n vectors, which stays in registers
    splat(x)                    x in every lane
    a + b, a - b, a * b, a / b  lane by lane
    fma(a, b, c)                a * b + c in one instruction
    where_less(a, b, x, y)      x in the lanes where a < b, else y
    lane(v, i), with_lane(...)  read or replace one lane
    power_of_two(n)             2 ** n, for whole n
    prefetch(p)                 start fetching p's cache line, without waiting for it
    fence()                     no instruction: it stops the compiler from merging loop rounds

Nothing checks bounds, and a pointer does not keep its array alive.
"""

import operator
import os
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core.cgutils import alloca_once, get_or_insert_function, unpack_tuple
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = binding.get_host_cpu_features()
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
WIDENS_FLOAT16 = _IS_ARM or bool(_FEATURES.get("f16c"))


def _choose_width() -> int:
    """As wide as lets the six sums of a tile, and their operands, stay in registers."""
    if forced := os.environ.get("MINIPAGED_VECTOR_WIDTH"):
        if forced not in ("8", "16", "32"):
            raise ValueError(f"MINIPAGED_VECTOR_WIDTH must be 8, 16 or 32, not {forced!r}.")
        return int(forced)
    if _FEATURES.get("avx512f"):
        return 32  # two 16-lane registers
    if _FEATURES.get("avx") or _IS_ARM:
        return 16  # two of AVX's 16 registers, or four of NEON's 32
    return 8


WIDTH = _choose_width()

# For annotations only: Numba infers the types that it compiles.
Vector = Any
Pointer = Any
Pair = Any  # of pointers

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(_INT, WIDTH)


class _VectorType(types.Type):
    pass


_vector = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _emit(build: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `build(builder, *arguments)` to the form in which Numba calls a code generator."""
    return lambda context, builder, signature, arguments: build(builder, *arguments)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, kind, name), arguments)


def _read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


@intrinsic
def address(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), _emit(lambda b, p, n: b.gep(p, [n]))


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


def _join(b: Any, low: Any, high: Any) -> Any:
    return b.shuffle_vector(low, high, _INTS(list(range(WIDTH))))


def _load_pair(b: Any, pair: Any) -> Any:
    half = ir.VectorType(ir.FloatType(), WIDTH // 2)
    return _join(b, *(_read(b, pointer, half) for pointer in unpack_tuple(b, pair)))


def _load_bfloat16(b: Any, pointer: Any) -> Any:
    """A bfloat16 is the top half of a float32. Word j holds lanes j (low) and j + WIDTH / 2."""
    kind = ir.VectorType(_INT, WIDTH // 2)
    words = _read(b, pointer, kind)
    low, high = b.shl(words, kind(16)), b.and_(words, kind(-0x10000))
    return b.bitcast(_join(b, low, high), _FLOATS)


# NumPy has no bfloat16 and Numba no float16, so integer types stand for them.
_LOADS = {
    types.float32: lambda b, p: _read(b, p, _FLOATS),
    types.int16: lambda b, p: b.fpext(_read(b, p, ir.VectorType(ir.HalfType(), WIDTH)), _FLOATS),
    types.uint16: _load_bfloat16,
}


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    return _vector(pointer), _emit(_load_pair if _is_pair(pointer) else _LOADS[pointer.dtype])


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def build(b: Any, p: Any, v: Any) -> None:
        b.store(v, b.bitcast(p, _FLOATS.as_pointer()), align=1)

    return types.void(pointer, _vector), _emit(build)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    def build(b: Any, p: Any) -> None:
        read, keep_close, data = _INT(0), _INT(3), _INT(1)
        byte = b.bitcast(p, ir.IntType(8).as_pointer())
        _call(b, "llvm.prefetch.p0", ir.VoidType(), byte, read, keep_close, data)

    return types.void(pointer), _emit(build)


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any) -> Any:
    """It is stack memory, until LLVM unrolls the loops over it and sees only constant indexes."""
    size = count.literal_value
    return types.CPointer(_vector)(count), _emit(lambda b, _: alloca_once(b, _FLOATS, size))


@intrinsic
def fence(_: Any) -> Any:
    def build(b: Any) -> None:
        b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.void(), _emit(build)


@intrinsic
def splat(_: Any, x: Any) -> Any:
    def build(b: Any, x: Any) -> Any:
        first = b.insert_element(_FLOATS(None), x, _INT(0))
        return b.shuffle_vector(first, first, _INTS(0))

    return _vector(types.float32), _emit(build)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(_vector, types.int64), _emit(ir.IRBuilder.extract_element)


@intrinsic
def with_lane(_: Any, vector: Any, index: Any, x: Any) -> Any:
    signature = _vector(_vector, types.int64, types.float32)
    return signature, _emit(lambda b, v, i, x: b.insert_element(v, x, i))


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    name = f"llvm.fmuladd.v{WIDTH}f32"
    return _vector(x, y, z), _emit(lambda b, *operands: _call(b, name, _FLOATS, *operands))


@intrinsic
def where_less(_: Any, left: Any, right: Any, x: Any, y: Any) -> Any:
    def build(b: Any, left: Any, right: Any, x: Any, y: Any) -> Any:
        return b.select(b.fcmp_ordered("<", left, right), x, y)

    return _vector(left, right, x, y), _emit(build)


@intrinsic
def power_of_two(_: Any, n: Any) -> Any:
    """Write n, from -126 to 127, into the exponent bits. -127 gives exactly 0."""

    def build(b: Any, n: Any) -> Any:
        # Floats from 2**23 up step by 1, so this sum has n + 127 in its lowest bits.
        bits = b.bitcast(b.fadd(n, _FLOATS(2.0**23 + 127)), _INTS)
        return b.bitcast(b.shl(bits, _INTS(23)), _FLOATS)

    return _vector(n), _emit(build)


def _define_operator(symbol: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    @intrinsic
    def lanewise(_: Any, x: Any, y: Any) -> Any:
        return _vector(x, y), _emit(instruction)

    @overload(symbol)
    def for_vectors(x: Any, y: Any) -> Any:
        def apply(x: Any, y: Any) -> Any:
            return lanewise(x, y)

        return apply if x == y == _vector else None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
