"""The int8 format, and a linear layer in it: the specification of `quantization="int8"`.

Every GROUP neighbours in a row share a scale, and each is stored as a whole multiple of it. Weights
are quantised once, and activations at every call. So a group's products are summed exactly, in
integers, and only the sums are scaled.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
LARGEST = 127  # -128 is not used: it has no positive twin
SMALLEST_SCALE = 1e-30  # a group of zeros must not divide by 0
WEIGHT_SCALE_DTYPE = torch.bfloat16  # it has float32's range
BYTES_PER_WEIGHT = 1 + WEIGHT_SCALE_DTYPE.itemsize / GROUP


def quantize(
    x: Tensor, scale_dtype: torch.dtype = torch.float32, limits_pairs: bool = False
) -> tuple[Tensor, Tensor]:
    """[rows, size] -> int8 [rows, groups, GROUP], and scales [rows, groups, 1].

    With `limits_pairs`, the sum of each two neighbours fits as well. That is a little coarser, and
    is how x86 without VNNI rounds activations for weights of 8 bits: see `cpu/products.py`.
    """
    groups = F.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    sizes = groups.abs()
    if limits_pairs:
        sizes = torch.cat([sizes, (groups[..., ::2] + groups[..., 1::2]).abs()], dim=-1)
    scales = (sizes.amax(-1, keepdim=True) / LARGEST).clamp(min=SMALLEST_SCALE)
    scales = scales.to(scale_dtype)
    integers = (groups * scales.float().reciprocal()).round_().clamp_(-LARGEST, LARGEST)
    return integers.to(torch.int8), scales


def dequantize(integers: Tensor, scales: Tensor, size: int) -> Tensor:
    return (integers * scales.float()).flatten(1)[:, :size]


class QuantizedLinear:
    """The reference. It multiplies the rounded numbers as floats, so it saves memory, not time."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.inputs, self.dtype = weight.shape[1], dtype
        self.integers, self.scales = quantize(weight, WEIGHT_SCALE_DTYPE)
        self.bias = None if bias is None else bias.to(torch.float32, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        weight = dequantize(self.integers, self.scales, self.inputs)
        return F.linear(dequantize(*quantize(x), self.inputs), weight, self.bias).to(self.dtype)

    def lookup(self, ids: Tensor) -> Tensor:
        return dequantize(self.integers[ids], self.scales[ids], self.inputs).to(self.dtype)
