"""Memory that starts on a cache line: a vector that lies across two costs two loads."""

import math

import numpy as np
from numpy.typing import DTypeLike

from minipaged_kernels.cpu.jit import helper
from minipaged_kernels.cpu.vector import WIDTH

CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """For weights and the KV cache. One more vector may be loaded past its end."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE + 4 * WIDTH, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


@helper
def scratch(rows: int, columns: int) -> np.ndarray:
    """For use inside a kernel. The columns are rounded up to whole vectors."""
    size = rows * ((columns + WIDTH - 1) // WIDTH * WIDTH)
    raw = np.empty(size + CACHE_LINE // 4, np.float32)
    start = -np.int64(raw.ctypes.data) % CACHE_LINE // 4
    return raw[start : start + size].reshape(rows, size // rows)


def keep_freed_memory() -> None:
    """Stop glibc from returning each layer's activations to the system and faulting them in again.

    It keeps freed memory up to the size of the largest block freed so far, if that is under 32 MB.
    """
    block = np.empty(31 * 2**20, np.uint8)
    del block
