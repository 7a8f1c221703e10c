"""Each type of GGUF: its values against the `gguf` package's, and its kernel against those."""

import gguf
import numpy as np
import pytest
import torch

from minipaged_kernels import Activation
from minipaged_kernels.cpu import CpuBackend, record
from minipaged_kernels.cpu.quantized import IntegerLinear, PlainIntegerLinear
from minipaged_kernels.gguf_types import QUANT_TYPES
from minipaged_kernels.matrices import QuantizedMatrix, stack
from minipaged_kernels.quantization import dequantize, quantize
from minipaged_kernels.reference import ReferenceBackend

each_type = pytest.mark.parametrize("name", QUANT_TYPES)
each_layer = pytest.mark.parametrize("layer", [IntegerLinear, PlainIntegerLinear])
ROWS = [1, 2, 3, 4, 5, 7, 13, 17, 61, 125]


def values(matrix):
    kind = gguf.GGMLQuantizationType[matrix.type.name]
    return torch.from_numpy(gguf.dequantize(matrix.data.reshape(len(matrix.data), -1), kind))


def random_matrix(name, outputs, blocks):
    """Any bytes at all, but for those with a factor that is not finite."""
    kind, rng = QUANT_TYPES[name], np.random.default_rng(outputs)
    data = rng.integers(256, size=(2 * outputs * blocks + 9, 1, kind.block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        is_finite = values(QuantizedMatrix(kind, data)).isfinite().all(1).numpy()
    return QuantizedMatrix(kind, data[is_finite][: outputs * blocks].reshape(outputs, blocks, -1))


def assert_product(out, x, weight, bias=0, limits_pairs=False):
    """Factors differ a millionfold, so each sum's error is set against the size of its terms."""
    x = dequantize(*quantize(x, limits_pairs=limits_pairs), x.shape[1]).double()
    error = torch.as_tensor(out) - (x @ weight.double().T + bias)
    assert (error.abs() <= 1e-6 * (x.abs() @ weight.double().abs().T + 1)).all()


@each_type
def test_values_are_the_packages(name):
    matrix = random_matrix(name, 77, 3)
    assert torch.equal(matrix.float(), values(matrix))
    assert torch.equal(matrix.T.float(), values(matrix).T)


@each_type
@each_layer
@pytest.mark.parametrize(("outputs", "blocks"), [(1, 1), (77, 3), (391, 2)])
def test_products_and_lookups(name, layer, outputs, blocks):
    torch.manual_seed(0)
    matrix, bias = random_matrix(name, outputs, blocks), torch.randn(outputs)
    linear, weight = CpuBackend(gguf_layer=layer).linear(matrix, bias), values(matrix)
    x = torch.randn(max(ROWS), weight.shape[1])
    all_at_once = linear(x.numpy())
    assert_product(all_at_once, x, weight, bias, linear.limits_pairs)
    for rows in ROWS:
        assert (linear(x[-rows:].numpy()) == all_at_once[-rows:]).all()
    ids = torch.randperm(outputs)
    assert torch.equal(torch.as_tensor(linear.lookup(ids.numpy())), weight[ids])


@each_type
def test_the_reference_back_end(name):
    torch.manual_seed(0)
    matrix, bias = random_matrix(name, 9, 2), torch.randn(9)
    linear = ReferenceBackend(torch.device("cpu"), torch.float32).linear(matrix, bias)
    x = torch.randn(5, matrix.shape[1])
    assert_product(linear(x), x, values(matrix), bias)
    assert torch.equal(linear.lookup(torch.tensor([8, 0])), values(matrix)[[8, 0]])


@each_type
@each_layer
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_integers_do_not_saturate(name, layer, byte):
    kind = QUANT_TYPES[name]
    data = np.full((1, 1, kind.block_bytes), byte, np.uint8)
    factors = {"Q2_K": slice(-4, None), "Q3_K": slice(-2, None), "Q6_K": slice(-2, None)}
    has_two = name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")
    data[..., factors.get(name, slice(4 if has_two else 2))] = 0x3C
    matrix = QuantizedMatrix(kind, data)
    linear = CpuBackend(gguf_layer=layer).linear(matrix)
    signs = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [1, 0], [0, -1]] * 2)
    for x in (signs.repeat(1, kind.block // 2)[:rows] for rows in (2, 10)):
        assert_product(linear(x.numpy()), x, values(matrix), 0, linear.limits_pairs)


@each_type
@pytest.mark.parametrize(
    ("columns", "stays_quantised"),
    [
        (torch.arange(256, 512), True),
        (torch.arange(512).view(4, 128)[[0, 2, 1, 3]].flatten(), True),
        (torch.arange(96, 288), True),
        (torch.arange(16, 48), False),
    ],
    ids=["whole blocks", "reordered", "whole groups", "through a group"],
)
def test_choosing_rows_and_columns_rounds_nothing(name, columns, stays_quantised):
    torch.manual_seed(0)
    matrix, rows = random_matrix(name, 40, 512 // QUANT_TYPES[name].block), torch.randperm(40)[:35]
    chosen, expected = matrix.index_select(1, columns)[rows], values(matrix)[rows][:, columns]
    assert torch.equal(chosen.float(), expected)
    assert isinstance(chosen, QuantizedMatrix) == stays_quantised
    if stays_quantised:
        assert torch.equal(chosen.narrow(1, 32, 64).float(), expected[:, 32:96])
        linear, x = (
            CpuBackend(gguf_layer=IntegerLinear).linear(chosen),
            torch.randn(3, len(columns)),
        )
        assert_product(linear(x.numpy()), x, expected, 0, linear.limits_pairs)


def test_stacked_matrices_keep_their_own_types_and_are_replayed():
    torch.manual_seed(0)
    matrices = [random_matrix(*each, 1) for each in [("Q4_K", 33), ("Q4_K", 5), ("Q6_K", 7)]]
    matrices.append(torch.randn(3, 256).half())
    assert [len(part) for part in stack(matrices)] == [38, 7, 3]
    ops, bias = CpuBackend(gguf_layer=IntegerLinear), torch.randn(48)
    linear, x = ops.linear(stack(matrices), bias), np.zeros((2, 256), np.float32)
    replay = record(lambda: linear(x))
    x[:] = torch.randn(x.shape).numpy()
    alone = [ops.linear(m, b)(x) for m, b in zip(matrices, bias.split([33, 5, 7, 3]), strict=True)]
    assert (replay() == np.concatenate(alone, axis=1)).all()


@pytest.mark.parametrize("names", [("Q4_0", "Q4_0", "Q8_0"), ("Q5_1", "IQ4_NL", "Q4_1")], ids=str)
@pytest.mark.parametrize("tokens", [1, 9, 130])
def test_experts_give_the_bits_of_separate_layers(names, tokens):
    torch.manual_seed(0)
    ops, count, size = CpuBackend(gguf_layer=IntegerLinear), 4, 64
    gate, up, down = (random_matrix(name, count * size + i, 2) for i, name in enumerate(names))
    rows = [slice(e * size, (e + 1) * size) for e in range(count)]
    matrices = [(stack([gate[each], up[each]]), down[each]) for each in rows]
    x, chosen = 1e-6 * torch.randn(tokens, size).numpy(), torch.randint(1, count, (tokens, 1))
    experts = ops.experts(matrices, count, Activation.SILU)  # nobody chooses the first
    out = experts(x, chosen.numpy(), np.ones((tokens, 1), np.float32))
    layers = [[ops.linear(matrix) for matrix in pair] for pair in matrices]
    assert np.isfinite(out).all() and out.any()
    for row, expert in enumerate(chosen.flatten()):
        first, second = layers[expert]
        inner = ops.activate(first(x[row : row + 1]), Activation.SILU, gated=True)
        assert (out[row] == second(inner)).all()


def test_experts_of_two_types_that_take_the_same_room_are_refused():
    pairs = [
        (random_matrix(name, 64, 1), random_matrix(name, 32, 1)) for name in ("Q4_0", "IQ4_NL")
    ]
    with pytest.raises(ValueError, match="Q4_0 and IQ4_NL"):
        CpuBackend(gguf_layer=IntegerLinear).experts(pairs, 2, Activation.SILU)
