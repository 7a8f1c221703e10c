"""The multiply-add of each format: `sums + x * w`, in every lane.

A dot-product instruction reads a lane as a 32-bit word of two bfloat16 or four int8, multiplies
them with their partners, and adds all the products into the lane's sum. It takes as long as a
float32 multiply-add, and does two or four times the work. Sums of int8 products are integers, and
exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir

from minipaged_kernels.cpu import formats
from minipaged_kernels.cpu.llvm import FLOATS, INTS, call, floats, integers, join, split
from minipaged_kernels.cpu.target import FEATURES, HAS_FMA, WIDTH

Build = Callable[[Any, Any, Any, Any], Any]  # (b, x, w, sums) -> sums


def fma(b: Any, x: Any, w: Any, sums: Any) -> Any:
    name = "fma" if HAS_FMA else "fmuladd"  # without the instruction, `fma` is a slow library call
    return call(b, f"llvm.{name}.v{WIDTH}f32", FLOATS, x, w, sums)


class Product(NamedTuple):
    name: str
    build: Build  # on one register's worth of words
    lanes: int = WIDTH
    weight_offset: int = 0  # a weight of 8 bits is stored with this added
    widen: Callable[[Any, Any, Any], Any] | None = None  # if `build` sums in 16 bits
    limits_pairs: bool = False  # see `_vpmaddubsw`

    def __call__(self, b: Any, *operands: Any) -> Any:
        return self.by_register(b, self.build, *operands)

    def by_register(self, b: Any, build: Callable[..., Any], *operands: Any) -> Any:
        pieces = [split(b, b.bitcast(each, INTS), min(self.lanes, WIDTH)) for each in operands]
        sums = [build(b, *piece) for piece in zip(*pieces, strict=True)]
        return b.bitcast(join(b, sums), FLOATS)


def _vdpbf16ps(b: Any, x: Any, w: Any, sums: Any) -> Any:
    kind = floats(x.type.count)
    return call(
        b, f"llvm.x86.avx512bf16.dpbf16ps.{32 * kind.count}", kind, b.bitcast(sums, kind), x, w
    )


def _imitate_vdpbf16ps(b: Any, x: Any, w: Any, sums: Any) -> Any:
    """Only for tests: it is slower than widening the weights."""
    (x_low, x_high), (w_low, w_high) = formats.widen_halves(b, x), formats.widen_halves(b, w)
    return fma(b, x_low, w_low, fma(b, x_high, w_high, b.bitcast(sums, FLOATS)))


def _vpdpbusd(b: Any, x: Any, w: Any, sums: Any) -> Any:
    """VNNI takes one operand as unsigned, so the weights are stored with 128 added."""
    return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * x.type.count}", sums.type, sums, w, x)


def _vpmaddubsw(b: Any, x: Any, w: Any, sums: Any) -> Any:
    """It sums two products in 16 bits, where 255 * 127 twice would saturate. But 255 * 128 fits,
    so beside weights of 8 bits, x is rounded with a scale that also limits the sum of each pair."""
    octets, shorts = integers(8, 4 * x.type.count), integers(16, 2 * x.type.count)
    name = "avx512.pmaddubs.w.512" if x.type.count == 16 else "avx2.pmadd.ub.sw"
    pairs = call(b, f"llvm.x86.{name}", shorts, b.bitcast(w, octets), b.bitcast(x, octets))
    return b.add(b.bitcast(sums, shorts), pairs)


def _vpmaddwd(b: Any, partial: Any, sums: Any) -> Any:
    shorts = integers(16, 2 * sums.type.count)
    name = "avx512.pmaddw.d.512" if sums.type.count == 16 else "avx2.pmadd.wd"
    return b.add(
        sums, call(b, f"llvm.x86.{name}", sums.type, b.bitcast(partial, shorts), shorts(1))
    )


def _on_arm(extension: str, instruction: str, operand: str) -> Build:
    """As assembly, since LLVM aborts on an instruction that it does not know the processor has."""
    text = f".arch_extension {extension}\n{instruction} $0.4s, $1.{operand}, $2.{operand}"

    def build(b: Any, x: Any, w: Any, sums: Any) -> Any:
        binding.initialize_native_asmparser()
        kind = ir.FunctionType(sums.type, [sums.type] * 3)
        return b.asm(kind, text, "=w,w,w,0", [x, w, sums], side_effect=False)

    return build


def _halves(b: Any, v: Any) -> tuple[Any, Any]:
    """The low and the high half of each lane, as signed numbers."""
    bits = v.type(v.type.element.width // 2)
    return b.ashr(b.shl(v, bits), bits), b.ashr(v, bits)


def _plain_int8(b: Any, x: Any, w: Any, sums: Any) -> Any:
    x, w, sums = (b.bitcast(each, integers(16, 2 * WIDTH)) for each in (x, w, sums))
    return b.add(sums, b.add(*map(b.mul, _halves(b, x), _halves(b, w))))


def _plain_widen(b: Any, partial: Any, sums: Any) -> Any:
    return b.add(sums, b.add(*_halves(b, partial)))


def _first_available(*choices: tuple[str, Product]) -> Product | None:
    return next((product for feature, product in choices if feature in FEATURES), None)


FLOAT32 = Product("float32", lambda b, *words: fma(b, *(b.bitcast(w, FLOATS) for w in words)))
PLAIN_INT8 = Product("plain code", _plain_int8, widen=_plain_widen)
VPMADDUBSW = Product("vpmaddubsw", _vpmaddubsw, 8, 128, widen=_vpmaddwd, limits_pairs=True)
INT8 = _first_available(
    ("avx512vnni", Product("vpdpbusd", _vpdpbusd, 16, weight_offset=128)),
    ("avxvnni", Product("vpdpbusd", _vpdpbusd, 8, weight_offset=128)),
    ("avx512bw", VPMADDUBSW._replace(lanes=16)),
    ("avx2", VPMADDUBSW),
    ("dotprod", Product("sdot", _on_arm("dotprod", "sdot", "16b"), 4)),
)
BFLOAT16 = _first_available(
    ("avx512bf16", Product("vdpbf16ps", _vdpbf16ps, 16)),
    ("bf16", Product("bfdot", _on_arm("bf16", "bfdot", "8h"), 4)),
)


def for_format(dtype: np.dtype) -> Product:
    return {
        formats.BFLOAT16_PAIRS: BFLOAT16 or Product("an imitation", _imitate_vdpbf16ps),
        formats.INT8: INT8 or PLAIN_INT8,
        formats.INT8_PLAIN: PLAIN_INT8,
    }.get(dtype, FLOAT32)
