"""The most that this processor can do: loops with nothing in them but arithmetic, or reading."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import aligned_empty
from minipaged_kernels.cpu.jit import kernel, thread_count
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import address, fma, load, prefetch, splat, store

ROUNDS = 10**7
BYTES = 2**29  # far more than any cache
STREAMS = 4  # a thread reads several faster than one
PREFETCH_FLOATS = 128


class Ceilings(NamedTuple):
    operations_per_second: float  # float32; a multiply-add is two
    bytes_per_second: float


def measure_ceilings() -> Ceilings:
    threads = thread_count()
    out = np.zeros((threads, WIDTH), np.float32)
    data = aligned_empty((threads, BYTES // 4 // threads // WIDTH * WIDTH), np.float32)
    data[:] = 1
    return Ceilings(
        threads * ROUNDS * 6 * WIDTH * 2 / _least_time(lambda: multiply_add(out, ROUNDS)),
        data.nbytes / _least_time(lambda: read(data, out)),
    )


def _least_time(work: Callable[[], None]) -> float:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@kernel()
def multiply_add(out: np.ndarray, rounds: int) -> None:
    """Six independent chains, so that none waits for its own last result."""
    for thread in prange(len(out)):
        x = load(address(out[thread])) * splat(0.0) + splat(0.5)
        a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
        for _ in range(rounds):
            a, b, c = fma(a, x, x), fma(b, x, x), fma(c, x, x)
            d, e, f = fma(d, x, x), fma(e, x, x), fma(f, x, x)
        store(address(out[thread]), a + b + c + d + e + f)


@kernel()
def read(data: np.ndarray, out: np.ndarray) -> None:
    for thread in prange(len(out)):
        start, total = address(data[thread]), splat(0.0)
        length = data.shape[1] // STREAMS // WIDTH * WIDTH
        for i in range(0, length, WIDTH):
            part = splat(0.0)
            for stream in range(STREAMS):
                prefetch(start + stream * length + i + PREFETCH_FLOATS)
                part = part + load(start + stream * length + i)
            total = total + part
        store(address(out[thread]), total)
