"""The reference and the Numba kernels against float64. test_cpu_builds.py reruns this file."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from minipaged_kernels import Draw
from minipaged_kernels.cpu import CpuBackend
from minipaged_kernels.cpu.tasks import list_tasks
from minipaged_kernels.machine import available_memory
from minipaged_kernels.reference import ReferenceBackend
from support import kernel_checks as checks


@pytest.fixture
def ops(backend):
    return (
        CpuBackend() if backend == "cpu" else ReferenceBackend(torch.device("cpu"), torch.float32)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 96), (77, 131), (576, 9), (50257, 8)])
def test_linear(ops, dtype, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    layer = ops.linear(weight, bias)
    for rows in [*range(1, 15), 25, 61, 125]:
        x, exact = checks.pair(ops, rows, inputs)
        checks.assert_close(ops, layer(x), exact @ weight.double().T + bias.double())
    ids = torch.tensor([0, outputs - 1, *torch.randint(outputs, (40,))])
    assert torch.equal(torch.as_tensor(layer.lookup(ops.array(ids))), weight[ids].float())


@pytest.mark.parametrize("shape", checks.ATTENTION_SHAPES, ids=str)
def test_attention(ops, shape):
    checks.check_attention(ops, *shape)


@pytest.mark.parametrize("window", [None, 300])
def test_attention_over_a_long_context(ops, window):
    checks.check_attention(ops, 4, 2, 32, 16, window, spans=[(1000, 1050), (700, 701)])


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (10, 5), (32, 32), (26, 1)])
@pytest.mark.parametrize("window", [None, 20])
def test_attention_for_many_decodes_and_short_chunks(ops, heads, kv_heads, window):
    """Their tasks take several KV heads each."""
    spans = [(start, start + 1 + start % 3) for start in range(0, 140, 7)]
    checks.check_attention(ops, heads, kv_heads, 24, 16, window, spans=spans)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_attention_s_tasks_cover_everything_once_and_are_enough_for_every_thread(threads):
    rng = random.Random(threads)
    widest = 0
    for _ in range(100):
        kv_heads, most_tokens = rng.randint(1, 12), rng.choice([1, 8, 24])
        new = [rng.choice([1, 1, 1, 2, 30]) for _ in range(rng.randint(1, 12))]
        starts, lengths = np.cumsum([0, *new]), np.array([n + rng.randrange(99) for n in new])
        tasks = list_tasks.py_func(threads, starts, lengths, kv_heads, most_tokens)
        covered = []
        for task in tasks:
            assert task.tokens * task.kv_heads <= most_tokens
            widest = max(widest, task.kv_heads)
            for token, head in np.ndindex(task.tokens, task.kv_heads):
                covered.append((task.first + token, task.kv_head + head))
        assert sorted(covered) == list(np.ndindex(sum(new), kv_heads))
        assert len(tasks) >= threads or kv_heads < threads
    assert widest > 1


@pytest.mark.skipif(available_memory() < 10e9, reason="reserves two 8.6 GB arrays, untouched")
def test_a_cache_past_two_to_the_31_elements(ops):
    checks.check_attention(ops, 2, 1, 64, 16, None, pool_blocks=2**31 // (64 * 16) + 100)


@pytest.mark.parametrize("head_size", [10, 24, 64, 80])
def test_rope(ops, head_size):
    checks.check_rope(ops, head_size)


@pytest.mark.parametrize(("rows", "size"), [(1, 576), (3, 7), (20, 100)])
def test_small_operations(ops, rows, size):
    checks.check_norms(ops, rows, size)
    checks.check_activations(ops, rows, size)


@pytest.mark.parametrize("top_ks", [[1, 5, 150, 203], [1, 5, 20]])
def test_sampling_by_bisection_equals_sampling_by_ranking(top_ks, monkeypatch):
    rng = random.Random(0)
    torch.manual_seed(0)
    logits = (torch.randn(400, 203) * 3).round(decimals=1)  # with many ties
    logits[::3, ::2] = -math.inf
    draws = [
        Draw(
            rng.choice([0, 0.01, 0.7, 1, 50, 1e30]),
            rng.choice(top_ks),
            rng.choice([1e-9, 0.31, 0.93, 1]),
            rng.choice([0, 0, 0.05, 1]),
            rng.choice([0, 1 - 2**-24, *(rng.random() for _ in range(8))]),
        )
        for _ in logits
    ]
    draws[::7] = [Draw(1, 203, 1, 0, 0.6)] * 58  # with no limit, they widen no ranking
    ranked, topk = [], torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "topk", lambda x, k: ranked.append(k) or topk(x, k))
    expected = checks.EXACT.sample(logits, draws)
    assert ranked == [max(top_ks)]
    assert len(set(expected)) > 100
    assert CpuBackend().sample(logits, draws) == expected
    assert logits[range(400), expected].isfinite().all()


def test_the_repetition_penalty(ops):
    logits = torch.tensor([[4.0, -4, 8], [1, 2, 3], [-6, 0, 6]]).repeat(3, 1)
    ids, counts = torch.tensor([1, 0, 2, 1] * 3).int(), torch.tensor([2, 0, 2] * 3).int()
    penalties = torch.tensor([2, 9, 0.5] * 3)
    ops.apply_repetition_penalty(logits, *map(ops.array, (ids, counts, penalties)))
    assert logits.tolist() == [[2, -8, 8], [1, 2, 3], [-6, 0, 12]] * 3


@pytest.mark.parametrize(("rows", "size"), [([2], 3), ([0, 11], 64), (range(1, 12), 263)])
def test_token_bitmasks(ops, rows, size):
    logits, allowed = torch.randn(12, size), torch.ones(12, size, dtype=torch.bool)
    allowed[list(rows)] = torch.rand(len(rows), size) < 0.5
    expected = logits.masked_fill(~allowed, -math.inf)
    bitmasks = np.packbits(allowed[list(rows)].numpy(), axis=1, bitorder="little")
    ops.apply_token_bitmasks(logits, ops.array(np.array(rows, np.int64)), ops.array(bitmasks))
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("temperature", [0, 1])
def test_sampling_from_broken_logits(ops, temperature):
    inf, nan = math.inf, math.nan
    logits = torch.tensor([[0, nan, 1], [-inf] * 3, [0, inf, 1], [-inf, -inf, 5]])
    assert ops.sample(logits, [Draw(temperature, 2, 0.9, 0, 0.5)] * 4) == [-1, -1, 1, 2]


def test_several_threads_may_call_the_kernels():
    layer = CpuBackend().linear(torch.randn(256, 256))
    x = torch.randn(64, 256).numpy()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layer, [x] * 200))
    assert all((result == layer(x)).all() for result in results)
