"""The kernels of the cheaper formats against their references. Other builds rerun this file."""

import math

import numpy as np
import pytest
import torch

from minipaged.runner import flatten
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels.cpu import CpuBackend, formats, products, record, self_check
from minipaged_kernels.cpu import linear as linear_module
from minipaged_kernels.cpu.bfloat16 import Bfloat16Linear
from minipaged_kernels.cpu.linear import Float32Linear, stagger
from minipaged_kernels.cpu.quantized import IntegerLinear, PlainIntegerLinear
from minipaged_kernels.cpu.wide_matmul import DEPTH, FEWEST_WIDE_ROWS, MOST_ROWS, suits_wide_tile
from minipaged_kernels.quantization import QuantizedLinear, dequantize, quantize
from minipaged_kernels.reference import ReferenceBackend
from support import kernel_checks as checks

SHAPES = [(1, 1), (64, 96), (77, 131), (576, 9), (5003, 33)]
ROWS = [*range(1, 15), 25, 61, 125]
CACHE_DTYPES = [torch.float16, torch.bfloat16]


def with_cache(backend, kv_dtype):
    if backend == "cpu":
        return CpuBackend(kv_dtype=kv_dtype)
    return ReferenceBackend(torch.device("cpu"), torch.float32, kv_dtype)


def in_int8(x, scale_dtype=torch.float32, limits_pairs=False):
    return dequantize(*quantize(x, scale_dtype, limits_pairs), x.shape[1])


def test_quantising_by_hand():
    x = torch.zeros(1, 35)
    x[0, :3], x[0, 32:] = torch.tensor([254, -100.9, 2.9]), torch.tensor([-0.5, 0.1, 0])
    integers, scales = quantize(x)
    assert integers[0, :, :3].tolist() == [[127, -50, 1], [-127, 25, 0]]
    assert scales.flatten().tolist() == pytest.approx([2, 0.5 / 127])


def test_limiting_pairs_by_hand():
    x = torch.zeros(2, 32)
    x[0, :4], x[1, :4] = torch.tensor([200, 54, 200, -200]), torch.tensor([54, -254, -200, 0])
    integers, scales = quantize(x, limits_pairs=True)
    assert integers[:, 0, :4].tolist() == [[100, 27, 100, -100], [27, -127, -100, 0]]
    assert scales.flatten().tolist() == [2, 2]


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_int8_products(outputs, inputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    ops, rounded = CpuBackend(layer=IntegerLinear), in_int8(weight, torch.bfloat16)
    layer = ops.linear(weight, bias)
    plain = CpuBackend(layer=PlainIntegerLinear).linear(weight, bias)
    reference = QuantizedLinear(weight, bias, torch.float32)
    for rows in ROWS:
        x = torch.randn(rows, inputs)
        for each in (layer, plain):
            inputs_as_rounded = in_int8(x, limits_pairs=each.limits_pairs)
            exact = inputs_as_rounded.double() @ rounded.double().T + bias.double()
            checks.assert_close(ops, each(x.numpy()), exact)
        checks.assert_close(ops, reference(x), exact)  # the plain code's, which limits no pairs
    ids = torch.tensor([0, outputs - 1, *torch.randint(outputs, (40,))])
    for rows in (layer.lookup(ids.numpy()), plain.lookup(ids.numpy()), reference.lookup(ids)):
        assert torch.equal(torch.as_tensor(rows), rounded[ids])


@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_integers_do_not_saturate(rows):
    signs = torch.tensor([[1.0] * 64, [-1.0] * 64, [1.0, -1.0] * 32, [1.0, 1.0, -1.0, -1.0] * 16])
    layer = CpuBackend(layer=IntegerLinear).linear(127 * signs)
    for sign in signs:
        x = 127 * sign.expand(rows, 64).contiguous()
        expected = in_int8(x, limits_pairs=layer.limits_pairs) @ (127 * signs).T
        assert torch.equal(torch.as_tensor(layer(x.numpy())), expected)


def test_int8_with_zeros_and_with_rows_of_very_different_sizes():
    """Stacked matrices are rows of one matrix, so each keeps its own scales."""
    torch.manual_seed(0)
    sizes = torch.tensor([0, 1e-20, 1e-3, 1, 1e6]).repeat_interleave(7)
    weight, x = torch.randn(35, 70) * sizes[:, None], torch.randn(4, 70)
    weight[:, 32:64] = x[0] = x[1, :32] = 0
    out = torch.as_tensor(CpuBackend(layer=IntegerLinear).linear(weight)(x.numpy()))
    assert ((out - x @ weight.T).abs() <= 0.2 * sizes).all()
    assert not out[0].any()


@pytest.mark.parametrize("layer", [IntegerLinear, Bfloat16Linear])
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_broken_row_stays_broken_and_harms_no_other(layer, broken):
    x = torch.ones(3, 40)
    x[1, 35] = broken
    out = torch.as_tensor(CpuBackend(layer=layer).linear(torch.ones(5, 40))(x.numpy()))
    assert out.isfinite().tolist() == [[True] * 5, [False] * 5, [True] * 5]


@pytest.mark.parametrize("rows", [2, 13, 125])
@pytest.mark.parametrize(("layer", "inputs"), [(Float32Linear, 1024), (Bfloat16Linear, 2048)])
def test_staggered_rows_keep_their_bits_and_are_replayed(layer, inputs, rows):
    torch.manual_seed(0)
    linear = CpuBackend(layer=layer).linear(torch.randn(33, inputs))
    x = np.zeros((rows, inputs), np.float32)
    assert stagger(linear.prepare(x)).strides[0] % 4096 == 64
    replay = record(lambda: linear(x))
    x[:] = torch.randn(x.shape).numpy()
    assert (replay() == np.concatenate([linear(row[None]) for row in x])).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(61, 3), (128, 2 * DEPTH + 5)])
def test_a_long_prompts_wide_tile_gives_the_usual_bits(dtype, outputs, inputs, monkeypatch):
    monkeypatch.setattr(Float32Linear, "has_wide_tile", True)  # at any vector width
    monkeypatch.setattr(linear_module, "suits_wide_tile", lambda rows, *_: rows > 50)
    torch.manual_seed(0)
    linear = CpuBackend().linear(torch.randn(outputs, inputs).to(dtype), torch.randn(outputs))
    for rows in (FEWEST_WIDE_ROWS + 1, 2 * MOST_ROWS + 3):
        x = torch.randn(rows, inputs).numpy()
        in_pieces = [linear(x[first : first + 50]) for first in range(0, rows, 50)]
        assert (linear(x) == np.concatenate(in_pieces)).all()


def test_the_wide_tile_is_for_many_rows_and_enough_tasks():
    assert suits_wide_tile(rows=512, panels=18, threads=2)
    assert not any(suits_wide_tile(*each) for each in [(64, 96, 2), (512, 19, 2), (512, 18, 8)])


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_bfloat16_products(outputs, inputs):
    """Through an imitation of the instruction, if this processor lacks it."""
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    ops, rounded = CpuBackend(layer=Bfloat16Linear), weight.bfloat16()
    layer = ops.linear(weight, bias)
    for rows in ROWS:
        x = torch.randn(rows, inputs)
        exact = x.bfloat16().double() @ rounded.double().T + bias.double()
        checks.assert_close(ops, layer(x.numpy()), exact)
    ids = torch.tensor([0, outputs - 1, *torch.randint(outputs, (40,))])
    assert torch.equal(torch.as_tensor(layer.lookup(ids.numpy())), rounded[ids].float())


@pytest.mark.parametrize("layer", [Float32Linear, Bfloat16Linear, IntegerLinear])
@pytest.mark.parametrize("shape", [(64, 96), (64, 1), (77, 131)], ids=str)
def test_a_matrix_may_lie_any_way_in_memory(layer, shape):
    """GPT-2's are transposed, and a rank's share may be some columns of a wider matrix."""
    torch.manual_seed(0)
    weight, x = torch.randn(shape), torch.randn(3, shape[1]).numpy()
    ops = CpuBackend(layer=layer)
    for view in (weight.T.contiguous().T, weight.repeat(1, 2)[:, shape[1] :]):
        assert (ops.linear(view)(x) == ops.linear(weight)(x)).all()


@pytest.mark.parametrize("kv_dtype", CACHE_DTYPES, ids=str)
@pytest.mark.parametrize("shape", checks.ATTENTION_SHAPES, ids=str)
def test_attention_over_a_16_bit_cache(backend, kv_dtype, shape):
    checks.check_attention(with_cache(backend, kv_dtype), *shape)


@pytest.mark.parametrize("kv_dtype", CACHE_DTYPES, ids=str)
def test_the_cache_rounds_as_torch_does(kv_dtype):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    values = torch.tensor([*ties, 0, 1e-7, -3e-5, 65504, -0.1, math.nan])
    ops = CpuBackend(kv_dtype=kv_dtype)
    cache = ops.allocate_cache(1, 1, 1, len(values))
    batch = flatten([Chunk(Sequence([0], block_table=[0]), 0, 1)], 1).on(ops)
    ops.write_cache(values.repeat(3)[None].numpy(), cache, batch)
    for array in cache:
        stored = torch.as_tensor(array).view(kv_dtype).flatten()
        torch.testing.assert_close(stored, values.to(kv_dtype), rtol=0, atol=0, equal_nan=True)


def test_a_value_too_large_for_float16_becomes_its_largest(backend):
    checks.check_float16_overflow(with_cache(backend, torch.float16))


@pytest.mark.parametrize("fault", [lambda out: out * 1.001, lambda out: 1 / 0])
@pytest.mark.parametrize(
    ("quantized", "special", "plain"),
    [(True, IntegerLinear, PlainIntegerLinear), (False, Bfloat16Linear, Float32Linear)],
)
def test_an_instruction_that_fails_its_check_is_not_used(
    quantized, special, plain, fault, monkeypatch
):
    def choose():
        return self_check.choose_layer(torch.bfloat16, quantized, lambda *a: warnings.append(a))

    warnings = []
    # As if this processor had both instructions.
    monkeypatch.setattr(products, "INT8", products.for_format(formats.INT8))
    monkeypatch.setattr(products, "BFLOAT16", products.for_format(formats.BFLOAT16_PAIRS))
    assert choose() is special and not warnings
    call = special.__call__
    monkeypatch.setattr(special, "__call__", lambda self, x: fault(call(self, x)))
    assert choose() is plain
    assert len(warnings) == 1 and "failed its check" in warnings[0][0]
