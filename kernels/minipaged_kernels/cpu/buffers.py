"""Memory that starts on a cache line: a vector that lies across two costs two loads."""

import math

import numpy as np
from numpy.typing import DTypeLike

from minipaged_kernels.cpu.jit import helper
from minipaged_kernels.cpu.target import WIDTH

CACHE_LINE = 64
HUGE_PAGE = 2**21
ARENA_BYTES = 2**27  # what is never touched takes no memory


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """For weights and the KV cache. One more vector may be loaded past its end."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE + 4 * WIDTH, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


class Arena:
    """Weights, end to end in large allocations, for which NumPy asks Linux for huge pages.

    A decode step reads them all. With 4 KB pages, translating addresses slows it by 10 to 40%.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            raw = np.empty(max(size, ARENA_BYTES) + 2 * HUGE_PAGE, np.uint8)
            self._free = raw[-raw.ctypes.data % HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken.view(dtype).reshape(shape)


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
