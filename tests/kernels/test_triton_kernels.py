"""The Triton kernels against float64: on the GPU if there is one, else in the interpreter."""

import itertools
import random
from functools import partial

import pytest
import torch

from minipaged_kernels import Activation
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


def limit_tiles(monkeypatch, most_rows):
    """As if only tiles of 16 keys and `most_rows` fitted. Returns a list of the refused ones."""
    import triton

    from minipaged_kernels.gpu import attention

    attend, refused = attention.attend, []

    def launch(grid, *arguments, **options):
        if options["KEYS"] > 16 or options["ROWS"] > most_rows:
            refused.append(tuple(options[key] for key in ("DECODE", "ROWS", "KEYS", "num_stages")))
            raise triton.OutOfResources(2, 1, "shared memory")
        attend[grid](*arguments, **options)

    class SmallGpu:
        def __getitem__(self, grid):
            return partial(launch, grid)

    monkeypatch.setattr(attention, "attend", SmallGpu())
    return refused


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "most_rows"),
    [(4, 2, 256, 16), (16, 1, 512, 8), (12, 2, 24, 4), (5, 1, 24, 4), (2, 1, 16, 1)],
)
def test_a_tile_that_does_not_fit_gives_way_to_a_smaller_one(
    monkeypatch, heads, kv_heads, head_size, most_rows
):
    refused, backend = limit_tiles(monkeypatch, most_rows), triton_backend()
    for spans in [(0, 3), (17, 22)], [(20, 21), (0, 1)], [(4, 6)]:
        checks.check_attention(backend, heads, kv_heads, head_size, 5, 19, spans)
    assert refused and len(refused) == len(set(refused))  # none is tried twice


def test_a_long_decode_is_split_in_a_small_tile_too(monkeypatch):
    limit_tiles(monkeypatch, most_rows=2)
    check_kernels(triton_backend(), heads=4, kv_heads=1, head_size=16, block_size=16)


def test_a_head_that_fits_no_tile_is_refused(monkeypatch):
    limit_tiles(monkeypatch, most_rows=0)
    with pytest.raises(ValueError, match="too little shared memory for a head size of 16"):
        checks.check_attention(triton_backend(), 2, 1, 16, 16, None, [(0, 2)])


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


def test_the_self_check_covers_windows_and_every_activation():
    without_windows, always_silu = (ReferenceBackend(torch.device("cpu"), DTYPES[0]) for _ in "ab")
    attention, activate = without_windows.attention, always_silu.activate
    without_windows.attention = lambda *arguments: attention(*arguments[:4])
    always_silu.activate = lambda x, _, gated: activate(x, Activation.SILU, gated)
    for backend in (without_windows, always_silu):
        with pytest.raises(ArithmeticError, match="relative error"):
            check_kernels(backend, 2, 1, 16, 16)
