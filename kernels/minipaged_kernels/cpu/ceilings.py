"""The most that this processor can do: loops with nothing in them but arithmetic, or reading."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import aligned_empty
from minipaged_kernels.cpu.jit import inline, kernel, thread_count
from minipaged_kernels.cpu.stealing import nothing_taken, share, take
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import address, fma, load, prefetch, splat, store

ROUNDS = 10**7
BYTES = 2**29  # far more than any cache
STREAMS = 4  # a thread reads several faster than one
PREFETCH_FLOATS = 128
TASKS = 50  # for each thread, so that fast cores do more than slow ones, as in the kernels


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
    taken = nothing_taken(len(out))
    for thread in prange(len(out)):
        _multiply_add_tasks(np.int64(thread), len(out), taken, rounds // TASKS, out)


@inline
def _multiply_add_tasks(
    thread: int, threads: int, taken: np.ndarray, rounds: int, out: np.ndarray
) -> None:
    """Six independent chains, so that none waits for its own last result."""
    x = load(address(out[thread])) * splat(0.0) + splat(0.5)
    a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
    for turn in range(threads):
        while take(taken, thread, (thread + turn) % threads, TASKS) >= 0:
            for _ in range(rounds):
                a, b, c = fma(a, x, x), fma(b, x, x), fma(c, x, x)
                d, e, f = fma(d, x, x), fma(e, x, x), fma(f, x, x)
    store(address(out[thread]), a + b + c + d + e + f)


@kernel()
def read(data: np.ndarray, out: np.ndarray) -> None:
    taken = nothing_taken(len(out))
    for thread in prange(len(out)):
        _read_tasks(np.int64(thread), len(out), taken, data, out)


@inline
def _read_tasks(
    thread: int, threads: int, taken: np.ndarray, data: np.ndarray, out: np.ndarray
) -> None:
    vectors, total = data.shape[1] // STREAMS // WIDTH, splat(0.0)  # in each stream
    for turn in range(threads):
        owner = (thread + turn) % threads
        first = address(data[owner])
        while True:
            task = take(taken, thread, owner, TASKS)
            if task < 0:
                break
            start, stop = share(vectors, task, TASKS)
            for i in range(start, stop):
                part = splat(0.0)
                for stream in range(STREAMS):
                    p = first + (stream * vectors + i) * WIDTH
                    prefetch(p + PREFETCH_FLOATS)
                    part = part + load(p)
                total = total + part
    store(address(out[thread]), total)
