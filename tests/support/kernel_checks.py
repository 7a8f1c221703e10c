"""Checks of one back end's operations against float64 arithmetic, shared by all back ends."""

import itertools
import random

import torch

from minipaged.runner import flatten
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels import Activation
from minipaged_kernels.reference import ReferenceBackend

EXACT = ReferenceBackend(torch.device("cpu"), torch.float64)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# heads, kv_heads, head_size, block_size, window
ATTENTION_SHAPES = [
    (9, 3, 64, 16, None),
    (14, 2, 80, 3, None),
    (32, 1, 24, 1, None),
    (4, 4, 96, 256, None),
    (2, 1, 128, 40, None),
    (6, 2, 10, 16, 8),
    (3, 3, 32, 5, 1),
    (4, 2, 16, 7, 33),
    (4, 2, 40, 8, 19),  # two blocks fill a vector: here of 16 lanes, below of 8, and above of 32
    (4, 2, 12, 4, None),
]


def fill_with_nan(array):
    """All ones is NaN in every format, whichever dtype stands for it."""
    torch.as_tensor(array).view(torch.uint8).fill_(255)


def pair(backend, *shape, scale=1.0):
    """The same random numbers for the back end and for float64."""
    values = (torch.randn(shape) * scale).to(backend.dtype)
    return backend.array(values.clone()), values.double()


def assert_close(backend, actual, expected):
    actual, tolerance = torch.as_tensor(actual).cpu().double(), TOLERANCE[backend.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def dense_attention(q, k, v, scale, window):
    """Unpaged attention over a whole sequence: [tokens, heads, head_size]."""
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    mask = (distance >= 0) & (distance < (window or len(q)))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, scale=scale, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1)


def check_attention(
    backend, heads, kv_heads, head_size, block_size, window, spans=None, pool_blocks=None
):
    """Store each sequence's past, then attend from its span (start, end) in one flat batch.

    With `pool_blocks`, only the far end of a pool of that size is used.
    """
    rng = random.Random(heads * head_size)
    torch.manual_seed(0)
    past = rng.randrange(1, 70)
    spans = spans or [(0, rng.randrange(2, 40)), (past, past + 1), (past, past + 29), (0, 1)]
    needed = [-(-end // block_size) for _, end in spans]
    used = sum(needed) + 2
    pool_blocks = pool_blocks or used
    cache = backend.allocate_cache(pool_blocks, block_size, kv_heads, head_size)
    for array in cache:
        fill_with_nan(array[-used:])
    blocks = iter(rng.sample(range(pool_blocks - used, pool_blocks), used))

    chunks, rows, expected = [], [], []
    for (start, end), count in zip(spans, needed, strict=True):
        sequence = Sequence([0] * end, block_table=list(itertools.islice(blocks, count)))
        qkv = torch.randn(end, heads + 2 * kv_heads, head_size).to(backend.dtype)
        if start:
            earlier = flatten([Chunk(sequence, 0, start)], block_size).on(backend)
            backend.write_cache(backend.array(qkv[:start].flatten(1)), cache, earlier)
        chunks.append(Chunk(sequence, start, end))
        rows.append(qkv[start:].flatten(1))
        q, k, v = qkv.double().split([heads, kv_heads, kv_heads], dim=1)
        k, v = (x.to(backend.kv_dtype).double() for x in (k, v))
        expected.append(dense_attention(q, k, v, 0.2, window)[start:])

    batch = flatten(chunks, block_size).on(backend)
    queries = backend.write_cache(backend.array(torch.cat(rows)), cache, batch)
    assert_close(
        backend, backend.attention(queries, cache, batch, 0.2, window), torch.cat(expected)
    )


def check_float16_overflow(backend):
    """Token 0's key and value are too large. Its query ignores the key; token 1's picks it."""
    qkv = torch.zeros(2, 3, 16)
    qkv[0, 1, 0], qkv[0, 2, :2], qkv[1, 0, 0] = 1e6, torch.tensor([1e6, -1e30]), 1
    batch = flatten([Chunk(Sequence([0, 0], block_table=[0]), 0, 2)], 16).on(backend)
    cache = backend.allocate_cache(1, 16, 1, 16)
    queries = backend.write_cache(backend.array(qkv.flatten(1)), cache, batch)
    out = torch.as_tensor(backend.attention(queries, cache, batch, 1.0))
    assert out.tolist() == [[65504, -65504] + [0] * 14] * 2


def check_rope(backend, head_size):
    """Late positions, where 16-bit angles would be wrong. Attention reads the keys back."""
    torch.manual_seed(0)
    frequencies = 10000 ** -(torch.arange(0, head_size, 2) / head_size)
    chunk = Chunk(Sequence([0] * 9, block_table=[2, 0, 1]), 0, 9)
    results = []
    for ops, qkv in zip((backend, EXACT), pair(backend, 9, 8 * head_size), strict=True):
        positions = ops.array(torch.arange(3997, 4006))
        rotation = ops.rotation(positions, ops.array(frequencies), 1.1)
        batch, cache = flatten([chunk], 4).on(ops), ops.allocate_cache(3, 4, 2, head_size)
        queries = ops.write_cache(qkv, cache, batch, rotation)
        results.append((rotation, queries, ops.attention(queries, cache, batch, 0.1)))
    for actual, expected in zip(*results, strict=True):
        assert_close(backend, actual, expected.double())


def check_norms(backend, rows, size):
    torch.manual_seed(0)
    arrays = [pair(backend, *shape) for shape in [(rows, size), (rows, size), (size,), (size,)]]
    ours, exact = zip(*arrays, strict=True)
    assert_close(
        backend, backend.add_rms_norm(*ours[:3], 0.01), EXACT.add_rms_norm(*exact[:3], 0.01)
    )
    assert_close(backend, backend.add_layer_norm(*ours, 0.01), EXACT.add_layer_norm(*exact, 0.01))
    assert_close(backend, ours[0], exact[0])  # the residual, added to twice

    ours, exact = zip(pair(backend, rows, 5 * size), pair(backend, 4, size), strict=True)
    backend.norm_heads(*ours, 0.01)
    EXACT.norm_heads(*exact, 0.01)
    assert_close(backend, ours[0], exact[0])


def check_activations(backend, rows, size):
    torch.manual_seed(0)
    for activation, gated, scale in itertools.product(Activation, (False, True), (1, 40)):
        # A large gate magnifies the error of torch's own GELU on AVX-512 past the tolerance.
        is_torchs = gated and activation == Activation.GELU and backend.name == "reference"
        scales = torch.tensor([scale, 1 if is_torchs else scale]).repeat_interleave(size)
        ours, exact = pair(backend, rows, 2 * size, scale=scales)
        expected = EXACT.activate(exact, activation, gated)
        assert_close(backend, backend.activate(ours, activation, gated), expected)
