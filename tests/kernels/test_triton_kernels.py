"""The Triton kernels against float64: on the GPU if there is one, else in the interpreter."""

import itertools
import random

import pytest
import torch

from minipaged_kernels.gpu.self_check import check_kernels
from minipaged_kernels.machine import available_memory
from minipaged_kernels.reference import ReferenceBackend
from support import kernel_checks as checks
from support.harness import TRITON_DEVICE

pytestmark = pytest.mark.triton

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def triton_backend(dtype=torch.float32, kv_dtype=None):
    from minipaged_kernels.gpu.backend import TritonBackend

    return TritonBackend(torch.device(TRITON_DEVICE), dtype, kv_dtype)


def random_shape(seed):
    rng = random.Random(seed)
    kv_heads, group = rng.randint(1, 3), rng.randint(1, 9)
    window = rng.choice([None, rng.randint(1, 90)])
    return kv_heads * group, kv_heads, rng.randint(1, 140), rng.randint(1, 256), window


@pytest.mark.parametrize("shape", checks.ATTENTION_SHAPES, ids=str)
def test_attention_in_float32(shape):
    checks.check_attention(triton_backend(), *shape)


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (3, 4, 5))]
)
def test_attention_at_random_shapes_in_each_dtype(seed):
    checks.check_attention(triton_backend(DTYPES[seed % 3]), *random_shape(seed))


@pytest.mark.parametrize(("dtype", "kv_dtype"), list(itertools.permutations(DTYPES, 2)), ids=str)
def test_a_cache_in_another_dtype(dtype, kv_dtype):
    check_kernels(triton_backend(dtype, kv_dtype), heads=4, kv_heads=2, head_size=24, block_size=5)


def test_a_value_too_large_for_float16_becomes_its_largest():
    checks.check_float16_overflow(triton_backend(torch.float32, torch.float16))


@pytest.mark.parametrize(
    ("dtype", "window"), [(torch.float32, None), (torch.float32, 520), (torch.bfloat16, None)]
)
def test_long_decodes_are_split_and_merged(dtype, window, monkeypatch):
    from minipaged_kernels.gpu import attention

    merge, grids = attention.merge, []

    class Spy:
        def __getitem__(self, grid):
            grids.append(grid)
            return merge[grid]

    monkeypatch.setattr(attention, "merge", Spy())
    spans = [(799, 800), (2, 3), (256, 257)]  # the short ones leave splits empty
    backend = triton_backend(dtype)
    if TRITON_DEVICE == "cpu":  # the interpreter would take seconds to store a thousand tokens
        write_cache = ReferenceBackend(backend.device, dtype).write_cache
        backend.write_cache = lambda *arguments: write_cache(*arguments).contiguous()
    checks.check_attention(backend, 3, 1, 24, 16, window, spans)
    assert grids == [(3 * 3,)]


def test_every_tile_finds_its_sequence():
    rng = random.Random(0)
    lengths = [1, 7, 8, 9, 16, 1, 1, 17, 2, 8, 1]  # a tile holds 8 tokens here
    spans = [(start := rng.randrange(20), start + length) for length in lengths]
    checks.check_attention(triton_backend(), 8, 1, 16, 4, None, spans)


def test_a_cache_past_two_to_the_31_elements():
    free = torch.cuda.mem_get_info()[0] if TRITON_DEVICE == "cuda" else available_memory()
    if free < 10e9:
        pytest.skip("reserves two 4.3 GB arrays")
    blocks = 2**31 // (64 * 16) + 100
    checks.check_attention(triton_backend(torch.float16), 2, 1, 64, 16, None, pool_blocks=blocks)


@pytest.mark.parametrize(("dtype", "head_size"), [*zip(DTYPES, [10, 80, 64], strict=True)])
def test_rope(dtype, head_size):
    checks.check_rope(triton_backend(dtype), head_size)


@pytest.mark.parametrize(("dtype", "size"), [*zip(DTYPES, [1100, 7, 64], strict=True)])
def test_small_operations(dtype, size):
    checks.check_norms(triton_backend(dtype), 3, size)
    checks.check_activations(triton_backend(dtype), 2, size)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_self_check_passes(dtype):
    check_kernels(triton_backend(dtype), 4, 2, 16, 16)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter meets our NaN
@pytest.mark.parametrize("error", [1.01, torch.nan])
@pytest.mark.parametrize("operation", ["attention", "write_cache", "activate", "add_rms_norm"])
def test_the_self_check_notices_a_wrong_kernel(operation, error):
    backend = triton_backend()
    right = getattr(backend, operation)
    setattr(backend, operation, lambda *args, **options: right(*args, **options) * error)
    with pytest.raises(ArithmeticError, match="relative error"):
        check_kernels(backend, 2, 1, 16, 16)
