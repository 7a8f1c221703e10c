"""Linear layers with integer products: on a GGUF file's matrix, or on floats rounded to int8."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from minipaged_kernels.cpu import formats, products, steps
from minipaged_kernels.cpu.buffers import Arena
from minipaged_kernels.cpu.jit import FEW_ROWS, helper, kernel, thread_count
from minipaged_kernels.cpu.linear import PackedLinear
from minipaged_kernels.cpu.quantized_matmul import quantized_matmul
from minipaged_kernels.cpu.quantized_rows import RECORD, quantize_rows
from minipaged_kernels.cpu.steps import WORDS, find_step, load_scale, load_words, read_layout
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import address, as_bytes, lane, registers
from minipaged_kernels.gguf_types import QUANT_TYPES, Blocks, Scales
from minipaged_kernels.matrices import Matrix, QuantizedMatrix
from minipaged_kernels.quantization import GROUP, WEIGHT_SCALE_DTYPE, quantize

INT8 = QUANT_TYPES["Q8_0"]  # ours differs only in its scales' dtype


class IntegerLinear(PackedLinear):
    """With the processor's own instruction."""

    format: np.dtype = formats.INT8

    def __init__(self, weight: Matrix, bias: Tensor | None, arena: Arena) -> None:
        self.type = weight.type if isinstance(weight, QuantizedMatrix) else INT8
        product = products.for_format(self.format)
        # Smaller integers read the same signed or unsigned. Whole bytes must suit the instruction.
        has_whole_bytes = self.type.bits == 8 or self.type.is_iq4
        self.zero_point = product.weight_offset if has_whole_bytes else self.type.zero_point
        self.limits_pairs = has_whole_bytes and product.limits_pairs
        super().__init__(weight, bias, arena)

    def pack(self, rows: Matrix) -> np.ndarray:
        blocks = rows.unpack() if isinstance(rows, QuantizedMatrix) else _round_to_int8(rows)
        if self.type.bits == 8 and not self.zero_point:
            blocks = blocks._replace(integers=blocks.integers - np.uint8(INT8.zero_point))
        layout = steps.find_layout(blocks, self.type.bits, self.zero_point, self.type.is_iq4)
        self.fields = np.array(layout, np.int64)
        return steps.pack(blocks, layout).view(self.format)

    def multiply(self, x: np.ndarray, out: np.ndarray) -> None:
        self.multiply_grouped(self.panels[None], x, np.array([0, len(x)]), out)

    def multiply_grouped(
        self, panels: np.ndarray, x: np.ndarray, starts: np.ndarray, out: np.ndarray
    ) -> None:
        records = np.empty((-(-self.inputs // GROUP), len(x), RECORD), np.float32)
        quantize_rows(x, self.fields, self.limits_pairs, records)
        quantized_matmul(panels, self.fields, self.bias, records, starts, out, thread_count())

    def unpack(self, ids: np.ndarray, out: np.ndarray) -> None:
        dequantize_rows(ids, self.panels, self.fields, out)


class PlainIntegerLinear(IntegerLinear):
    """With code that any processor runs."""

    format = formats.INT8_PLAIN


def _round_to_int8(rows: Tensor) -> Blocks:
    integers, scales = quantize(rows, WEIGHT_SCALE_DTYPE)
    unsigned = integers.view(torch.uint8).numpy() + np.uint8(INT8.zero_point)
    return Blocks(unsigned, Scales(scales.view(torch.uint16).numpy()))


@kernel(serial_below=FEW_ROWS, typed_by=1)
def dequantize_rows(
    ids: np.ndarray, panels: np.ndarray, fields: np.ndarray, out: np.ndarray
) -> None:
    for row in prange(len(ids)):
        _dequantize_row(panels[ids[row] // WIDTH], ids[row] % WIDTH, fields, out[row])


@helper
def _dequantize_row(panel: np.ndarray, column: int, fields: np.ndarray, out: np.ndarray) -> None:
    layout, words = read_layout(fields), registers(WORDS)
    size = GROUP // layout.groups
    for first in range(0, len(out), size):
        number, group = first // GROUP, first % GROUP // size
        block = address(panel[number // layout.steps])
        step = find_step(block, number % layout.steps, layout)
        load_words(step, layout.bits, layout.is_iq4 > 0, layout, words)
        scale, minimum = lane(load_scale(block, step, layout, 0, group), column), np.float32(0)
        if layout.kinds == 2:
            minimum = lane(load_scale(block, step, layout, 1, group), column)
        for k in range(first, min(first + size, len(out))):
            stored = as_bytes(words + k % GROUP // 4)[4 * column + k % 4]
            out[k] = np.float32(np.int8(stored - layout.zero_point)) * scale + minimum
