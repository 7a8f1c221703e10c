"""Choosing the linear layer. A special instruction is used only if it agrees with the reference."""

from collections.abc import Callable

import torch

from minipaged_kernels.cpu import products
from minipaged_kernels.cpu.bfloat16 import Bfloat16Linear
from minipaged_kernels.cpu.buffers import Arena
from minipaged_kernels.cpu.linear import Float32Linear, PackedLinear
from minipaged_kernels.cpu.quantized import IntegerLinear, PlainIntegerLinear
from minipaged_kernels.quantization import QuantizedLinear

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
    """Rows of all 1 or all -1 quantise to ±127, which shows whether a sum saturates."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 101, generator=generator).bfloat16() for rows in (77, 19))
    weight[0], weight[1], x[0], x[1] = 1, -1, 1, -1
    weight, x = weight.float(), x.float()
    layer, expected = kind(weight, None, Arena()), x @ weight.T
    if isinstance(layer, IntegerLinear):
        expected = QuantizedLinear(weight, None, x.dtype)(x, layer.limits_pairs)
    for rows in (1, len(x)):  # floats have a kernel for each
        actual = torch.from_numpy(layer(x[:rows].numpy()))
        error = float((actual - expected[:rows]).norm() / expected[:rows].norm())
        if not error <= TOLERANCE:  # written so that NaN fails
            raise ArithmeticError(f"a relative error of {error:.1e}")
