"""What the vector type, its formats and its products need to emit LLVM instructions.

Throughout, `b` is LLVM's builder: each of its methods appends one instruction.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import models, register_model

from minipaged_kernels.cpu.target import WIDTH

INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
INTS = ir.VectorType(INT, WIDTH)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def emit(build: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `build(b, *arguments)` to the form in which Numba calls a code generator."""
    return lambda context, b, signature, arguments: build(b, *arguments)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(get_or_insert_function(b.module, kind, name), arguments)


def integers(bits: int, lanes: int) -> Any:
    return ir.VectorType(ir.IntType(bits), lanes)


def floats(lanes: int) -> Any:
    return ir.VectorType(ir.FloatType(), lanes)


def load_as(b: Any, pointer: Any, kind: Any) -> Any:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def broadcast(b: Any, x: Any, lanes: int = WIDTH) -> Any:
    first = b.insert_element(ir.VectorType(x.type, lanes)(None), x, INT(0))
    return b.shuffle_vector(first, first, integers(32, lanes)(0))


def split(b: Any, vector: Any, lanes: int) -> list[Any]:
    """Into pieces of `lanes` lanes each."""
    pieces = (list(range(first, first + lanes)) for first in range(0, vector.type.count, lanes))
    return [b.shuffle_vector(vector, vector, integers(32, lanes)(piece)) for piece in pieces]


def join(b: Any, pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    low, high = join(b, pieces[: len(pieces) // 2]), join(b, pieces[len(pieces) // 2 :])
    lanes = 2 * low.type.count
    return b.shuffle_vector(low, high, integers(32, lanes)(list(range(lanes))))
