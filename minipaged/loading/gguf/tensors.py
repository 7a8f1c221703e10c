"""A tensor's bytes, as floats or as a quantised matrix."""

from pathlib import Path

import numpy as np
import torch
from numpy import ndarray

from minipaged.loading.gguf.header import StoredTensor
from minipaged_kernels.gguf_types import QUANT_TYPES
from minipaged_kernels.matrices import Matrix, QuantizedMatrix

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The bytes of a block at which its float16 factors begin, where that is not just the first.
FACTORS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
FACTORS |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))
EXPONENT = 0x7C  # in a float16's upper byte. All its bits are set in infinity and NaN


def refuse_other_types(tensors: dict[str, StoredTensor]) -> None:
    if others := {tensor.type for tensor in tensors.values()} - {*FLOATS, *QUANT_TYPES}:
        raise ValueError(
            f"It has tensors of type {' and '.join(sorted(others))}, which is not supported. "
            f"Choose a file with only these: {', '.join([*FLOATS, *QUANT_TYPES])}."
        )


def map_bytes(path: Path, tensor: StoredTensor) -> ndarray:
    """uint8 [..., row_bytes]. A mapping's pages count as our memory for as long as it lasts, so
    each tensor has its own."""
    shape = *tensor.shape[:-1], tensor.row_bytes
    return np.asarray(np.memmap(path, np.uint8, "c", tensor.offset, shape))


def as_stored(data: ndarray, tensor: StoredTensor) -> Matrix:
    if tensor.type in FLOATS:
        floats = torch.from_numpy(data).view(FLOATS[tensor.type])
        if floats.dim() == 1 and not floats.isfinite().all():
            raise ValueError("it is damaged: a number is not finite")
        return floats
    kind = QUANT_TYPES[tensor.type]
    blocks = data.reshape(-1, tensor.row_bytes // kind.block_bytes, kind.block_bytes)
    for start in FACTORS.get(kind.name, (0,)):
        if (blocks[..., start + 1] & EXPONENT).max() == EXPONENT:
            raise ValueError("it is damaged: a block's scale is not finite")
    matrix = QuantizedMatrix(kind, blocks)
    return matrix if len(tensor.shape) == 2 else matrix.float().view(tensor.shape)


def dequantized_by_gguf(data: ndarray, tensor: StoredTensor) -> Matrix:
    """The reference for `as_stored`, with none of our code."""
    import gguf

    return torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.type]))
