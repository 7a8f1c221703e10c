"""The CPU kernels for recurrent layers, experts and small operations, against the reference."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch

from minipaged.runner import flatten
from minipaged.runner.hybrid import state_batch
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels import Activation, Routing, StateCache, quantization
from minipaged_kernels.cpu import CpuBackend, formats, products
from minipaged_kernels.cpu.self_check import choose_layer
from minipaged_kernels.reference import ReferenceBackend
from support.kernel_checks import EXACT, assert_close, fill_with_nan, pair

CPU = torch.device("cpu")
REFERENCE = ReferenceBackend(CPU, torch.float32)
OFFSET = 5


def run_in_chunks(ops, operation, floats, block_floats, ends):
    """Two sequences side by side, in scattered blocks of a pool of NaN."""
    size = -(-(OFFSET + floats) // block_floats)
    pool = ops.allocate_pool(size * 2 * (len(ends) + 1), block_floats)
    fill_with_nan(pool)
    blocks = iter(random.Random(0).sample(range(len(pool)), len(pool)))
    total, outputs = ends[-1], []
    sequences = [Sequence([0] * total, block_table=[0]) for _ in range(2)]
    for sequence, position in itertools.product(sequences, [0, *ends]):
        sequence.states[position] = list(itertools.islice(blocks, size))
    for start, end in itertools.pairwise([0, *ends]):
        chunks = [Chunk(sequence, start, end) for sequence in sequences]
        batch = state_batch(flatten(chunks, total), chunks).on(ops)
        rows = [*range(start, end), *range(total + start, total + end)]
        out = operation(ops, rows, StateCache(pool, OFFSET), batch)
        outputs.append(torch.as_tensor(out).unflatten(0, (2, -1)))
    return torch.cat(outputs, dim=1)


def check_recurrence(operation, floats, block_floats):
    whole = run_in_chunks(CpuBackend(), operation, floats, block_floats, [19])
    expected = run_in_chunks(REFERENCE, operation, floats, block_floats, [6, 19])
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=2e-5)
    chunked = run_in_chunks(CpuBackend(), operation, floats, block_floats, [1, 2, 4, 18, 19])
    assert torch.equal(chunked, whole)


@pytest.mark.parametrize("block_floats", [7, 96, 10_000])
@pytest.mark.parametrize(("channels", "taps"), [(1, 4), (70, 1), (70, 7), (2500, 3)])
def test_causal_conv(channels, taps, block_floats):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(38, channels), torch.randn(taps, channels), torch.randn(channels)

    def convolve(ops, rows, cache, batch):
        return ops.causal_conv(*map(ops.array, (x[rows], weight, bias)), cache, batch)

    check_recurrence(convolve, (taps - 1) * channels, block_floats)


@pytest.mark.parametrize("block_floats", [7, 96, 100_000])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 6, 10, 36), (2, 2, 128, 128)], ids=str)
def test_gated_delta_rule(sizes, block_floats):
    torch.manual_seed(0)
    key_heads, heads, key_size, value_size = sizes
    q_and_k = torch.nn.functional.normalize(torch.randn(38, 2 * key_heads, key_size), dim=2)
    qkv = torch.cat([q_and_k.flatten(1), torch.randn(38, heads * value_size)], dim=1)
    gates = torch.randn(38, 2 * heads)
    gates[7], gates[11] = 200, -200  # where a plain sigmoid or softplus overflows
    decays = torch.stack([0.2 * torch.rand(heads), torch.randn(heads)])

    def recur(ops, rows, cache, batch):
        inputs = map(ops.array, (qkv[rows], gates[rows], decays))
        return ops.gated_delta_rule(*inputs, (key_heads, key_size), cache, batch)

    check_recurrence(recur, heads * key_size * value_size, block_floats)


@pytest.fixture
def ops(backend):
    return CpuBackend() if backend == "cpu" else REFERENCE


def routing_on(ops, top_k, uses_sigmoid, bias, normalises, scales):
    bias, scales = (ops.array(torch.tensor(each, dtype=torch.float32)) for each in (bias, scales))
    return Routing(top_k, uses_sigmoid, bias, normalises, scales)


def test_a_routers_bias_chooses_but_does_not_weigh(ops):
    logits = ops.array(torch.tensor([[0.9, 0.6, 0.2, 0.1]]).logit())
    routing = routing_on(ops, 2, True, [0, 0, 0, 1], True, [1, 1, 1, 3])
    chosen, weights = ops.route(logits, routing)
    assert chosen.tolist() == [[3, 0]]
    assert weights[0].tolist() == pytest.approx([0.1 * 3, 0.9], abs=1e-5)


@pytest.mark.parametrize("normalises", [False, True])
def test_softmax_routing(ops, normalises):
    logits = ops.array(torch.tensor([[0.1, 0.5, 0.1, 0.3]]).log() + 100)
    chosen, weights = ops.route(logits, routing_on(ops, 2, False, [0] * 4, normalises, [1] * 4))
    expected = [5 / 8, 3 / 8] if normalises else [0.5, 0.3]
    assert chosen.tolist() == [[1, 3]] and weights[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_row_of_nan_chooses_real_experts_and_stays_nan(ops):
    logits = ops.array(torch.full((1, 5), torch.nan))
    chosen, weights = ops.route(logits, routing_on(ops, 3, False, [0] * 5, True, [1] * 5))
    assert len(set(chosen[0].tolist()) & set(range(5))) == 3 and np.isnan(weights.tolist()).all()


@pytest.mark.parametrize(
    ("dtype", "int8"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.bfloat16, 1)]
)
@pytest.mark.parametrize(("hidden", "inner"), [(70, 21), (1024, 96)])
def test_experts(dtype, int8, hidden, inner, monkeypatch):
    """Expert 2 is NaN and gets no token. The others get from one row to more than a tile's."""
    torch.manual_seed(0)
    matrices = [
        (
            (torch.randn(2 * inner, hidden) / hidden**0.5).to(dtype),
            (torch.randn(hidden, inner) / inner**0.5).to(dtype),
        )
        for _ in range(5)
    ]
    matrices[2] = tuple(each * torch.nan for each in matrices[2])
    cpu = CpuBackend(layer=choose_layer(torch.float32, int8, warn=None))
    ours = cpu.experts(matrices, 5, Activation.SILU)
    theirs = ReferenceBackend(CPU, torch.float32, quantized=int8).experts(
        matrices, 5, Activation.SILU
    )
    # Both have rounded their weights. The reference must round activations as this processor does.
    limits_pairs = products.for_format(formats.INT8).limits_pairs
    rounding = functools.partial(quantization.quantize, limits_pairs=limits_pairs)
    monkeypatch.setattr(quantization, "quantize", rounding)
    chosen = torch.tensor([[4, 1], [1, 0], [0, 1], *[[3, 0]] * 70])
    x, weights = torch.randn(len(chosen), hidden), torch.rand(chosen.shape)

    together = torch.as_tensor(ours(*map(cpu.array, (x, chosen, weights))))
    expected = theirs(x, chosen, weights)
    assert (together - expected).norm() / expected.norm() < (2e-3 if int8 else 1e-5)
    for row in (0, 1, 50):
        alone = ours(*(cpu.array(each[row, None]) for each in (x, chosen, weights)))
        assert torch.equal(torch.as_tensor(alone)[0], together[row])


@pytest.mark.parametrize(("rows", "size"), [(1, 2), (3, 34), (20, 128)])
def test_small_operations(rows, size):
    torch.manual_seed(0)
    cpu = CpuBackend()
    shapes = [(rows, 3 * size)] * 2 + [(rows, 3), (size,), (rows, size)]
    results = []
    for ops, arrays in zip(
        (cpu, EXACT), zip(*(pair(cpu, *s) for s in shapes), strict=True), strict=True
    ):
        x, y, few, weight, rotation = arrays
        found = [ops.rms_norm(x, weight, 0.01), ops.add(x, y, 0.3, 2.0)]
        found += [ops.gate(x, gates, each) for gates in (y, few) for each in Activation]
        results.append(
            [*found, ops.soft_cap(ops.add(x, y, 20.0, 20.0), 3.0), ops.rotate(y, rotation)]
        )
    for ours, exact in zip(*results, strict=True):
        assert_close(cpu, ours, exact)
