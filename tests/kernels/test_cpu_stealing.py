"""Threads take work as they finish. test_cpu_builds.py reruns this file."""

from types import FunctionType, SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from minipaged.runner import flatten
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels.cpu import CpuBackend, backend, jit, linear
from minipaged_kernels.cpu.linear import Float32Linear
from minipaged_kernels.cpu.quantized import IntegerLinear
from minipaged_kernels.cpu.stealing import nothing_taken, share, take
from minipaged_kernels.cpu.vector import address, atomic_add
from support.harness import run_python

KERNELS = [(linear, "matmul"), (linear, "matvec"), (backend, "paged_attention")]

BOTH_CHECKS = """
import sys, numba, pytest
sys.path.insert(0, "tests/kernels")
import test_cpu_stealing as tests
tests.test_racing_threads_do_every_task_once()
tests.test_any_number_of_threads_gives_the_same_bits(tests.Float32Linear, pytest.MonkeyPatch())
print(numba.threading_layer(), numba.get_num_threads())
"""


@jit.kernel()
def count_runs(runs, threads):
    taken = nothing_taken(threads)
    for thread in numba.prange(threads):
        count_tasks(np.int64(thread), threads, taken, runs)


@jit.helper
def count_tasks(thread, threads, taken, runs):
    for turn in range(threads):
        owner = (thread + turn) % threads
        start, stop = share(len(runs), owner, threads)
        while True:
            task = take(taken, thread, owner, stop - start)
            if task < 0:
                break
            atomic_add(address(runs) + start + task, 1)


def test_racing_threads_do_every_task_once():
    for threads in (1, 2, 3, 7):
        for count in [*range(40), 200_000]:
            runs = np.zeros(count, np.int64)
            count_runs(runs, threads)
            assert (runs == 1).all()


def test_an_owner_takes_from_the_front_and_helpers_from_the_back():
    @numba.njit
    def take_from_thread_0(takers):
        taken = nothing_taken(3)
        return [take(taken, thread, 0, 5) for thread in takers]

    assert take_from_thread_0(np.array([0, 1, 2, 0, 1, 0, 2])) == [0, 4, 3, 1, 2, -1, -1]


def full_of_nan(shape, dtype):
    return np.full(shape, np.nan, dtype)


def run_kernels(monkeypatch, threads, layer=Float32Linear):
    """Every output, as bytes. Results start as NaN, so a task that nobody does shows."""
    torch.manual_seed(0)
    ops = CpuBackend(layer=layer)
    ops.threads = threads
    weights = ops.linear(torch.randn(1000, 70))
    cache = ops.allocate_cache(12, 16, 3, 24)
    for array in cache:
        array[:] = torch.randn(array.shape).numpy()
    first, second = (Sequence([0] * 90, block_table=list(range(i, 12, 2))) for i in (0, 1))
    with monkeypatch.context() as patch:
        patch.setattr(linear, "thread_count", lambda: threads)
        for module in (linear, backend):
            patch.setattr(module, "np", SimpleNamespace(**vars(np) | {"empty": full_of_nan}))
        results = [weights(torch.randn(rows, 70).numpy()) for rows in (1, 5, 130)]
        for chunks in [Chunk(first, 89, 90)], [Chunk(first, 50, 51), Chunk(second, 20, 90)]:
            queries = torch.randn(sum(map(len, chunks)), 6, 24).numpy()
            results.append(ops.attention(queries, cache, flatten(chunks, 16).on(ops), 0.2))
    assert not any(np.isnan(result).any() for result in results)
    return [result.tobytes() for result in results]


@pytest.mark.parametrize("layer", [Float32Linear, IntegerLinear])
def test_any_number_of_threads_gives_the_same_bits(layer, monkeypatch):
    alone = run_kernels(monkeypatch, 1, layer)
    for threads in (2, 3, 5, 64):
        assert run_kernels(monkeypatch, threads, layer) == alone


@pytest.mark.slow
def test_five_real_threads_under_the_workqueue_layer():
    five = "import torch; from minipaged_kernels import machine\n"
    five += "machine.usable_cores = lambda: 5; torch.set_num_threads(5)"
    options = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "5"}
    run = run_python("-c", five + BOTH_CHECKS, **options)
    assert run.stdout.split() == ["workqueue", "5"], run.stderr


@numba.njit
def only_thread_1(threads):
    return range(1, 2)


@pytest.mark.slow
def test_one_thread_does_the_tasks_of_those_that_are_held_up(monkeypatch):
    """The real kernels, built with a `prange` in which threads 0 and 2 never arrive."""
    expected = run_kernels(monkeypatch, 3)
    for module, name in KERNELS:
        source = getattr(module, name).serial.py_func
        names = source.__globals__ | {"prange": only_thread_1}
        held_up = jit._jit(FunctionType(source.__code__, names, f"{name}_held_up"), parallel=False)
        monkeypatch.setattr(module, name, held_up)
    assert run_kernels(monkeypatch, 3) == expected
