"""Choosing the linear layer. A special instruction is used only if it agrees with the reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from minipaged_kernels.cpu import products
from minipaged_kernels.cpu.bfloat16 import Bfloat16Linear
from minipaged_kernels.cpu.buffers import Arena
from minipaged_kernels.cpu.linear import Float32Linear, PackedLinear
from minipaged_kernels.cpu.quantized import IntegerLinear, PlainIntegerLinear
from minipaged_kernels.gguf_types import QUANT_TYPES
from minipaged_kernels.matrices import QuantizedMatrix
from minipaged_kernels.quantization import WEIGHT_SCALE_DTYPE, dequantize, quantize

TOLERANCE = 1e-5  # both sides multiply the same rounded numbers


def choose_layer(
    dtype: torch.dtype, quantized: bool, warn: Callable[[str, str], None]
) -> type[PackedLinear]:
    """`warn` takes a cause and its remedy."""
    special: type[PackedLinear]
    plain: type[PackedLinear]
    if quantized:
        product, special, plain = products.INT8, IntegerLinear, PlainIntegerLinear
    else:
        product = products.BFLOAT16 if dtype == torch.bfloat16 else None
        special, plain = Bfloat16Linear, Float32Linear
    if product is None:
        return plain
    try:
        check_layer(special)
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        warn(f"The matmul with {product.name} failed its check ({cause})", "Using slower code")
        return plain
    return special


def check_layer(kind: type[PackedLinear]) -> None:
    """Rows of all 1 or all -1 quantise to the largest integers, which shows if a sum saturates."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 256, generator=generator).bfloat16() for rows in (77, 19))
    weight[0], weight[1], x[0], x[1] = 1, -1, 1, -1
    weight, x = weight[:, :101].float(), x.float()
    layer = kind(weight, None, Arena())
    if not isinstance(layer, IntegerLinear):
        return _compare(layer, x[:, :101], weight)
    _compare(layer, x[:, :101], dequantize(*quantize(weight, WEIGHT_SCALE_DTYPE), 101))
    for name in ("Q4_K", "Q6_K", "IQ4_XS"):  # these sum in 16 bits, or look their levels up
        shape = 5, 1, QUANT_TYPES[name].block_bytes
        data = torch.randint(64, shape, generator=generator, dtype=torch.uint8)  # finite factors
        matrix = QuantizedMatrix(QUANT_TYPES[name], data.numpy())
        _compare(kind(matrix, None, Arena()), x, matrix.float())


def _compare(layer: PackedLinear, x: Tensor, weight: Tensor) -> None:
    x = rounded = x.contiguous()
    if isinstance(layer, IntegerLinear):
        rounded = dequantize(*quantize(x, limits_pairs=layer.limits_pairs), x.shape[1])
    for rows in (1, len(x)):  # few rows and many take different loops
        actual, expected = torch.from_numpy(layer(x[:rows].numpy())), rounded[:rows] @ weight.T
        error = float((actual - expected).norm() / expected.norm())
        if not error <= TOLERANCE:  # written so that NaN fails
            raise ArithmeticError(f"a relative error of {error:.1e}")
