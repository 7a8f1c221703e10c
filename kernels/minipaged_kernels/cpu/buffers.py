"""Memory for weights and the KV cache."""

import math

import numpy as np
from numpy.typing import DTypeLike

from minipaged_kernels.cpu.vector import WIDTH

CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that starts on a cache line, and past whose end one more vector may be loaded."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE + 4 * WIDTH, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def keep_freed_memory() -> None:
    """Stop glibc from returning each layer's activations to the system and faulting them in again.

    It keeps freed memory up to the size of the largest block freed so far, if that is under 32 MB.
    """
    block = np.empty(31 * 2**20, np.uint8)
    del block
