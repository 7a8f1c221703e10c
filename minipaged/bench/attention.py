"""The Triton attention kernel against its two ceilings: a plain copy, and unpaged attention."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minipaged.models.base import ModelShape
from minipaged.runner import flatten
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels import Backend, Batch
from minipaged_kernels.tolerance import require_close

BLOCK_SIZE = 16


@dataclass(frozen=True)
class AttentionResult:
    sequences: int
    queries: int  # for each sequence: 1, or its whole context
    context: int
    seconds: float
    sdpa_seconds: float
    bytes_per_second: float  # of K and V, each counted once


def time_call(call: Callable[[], Any], device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench  # times with events, and empties the L2 cache

        return do_bench(call, return_mode="median") / 1000
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def copy_bandwidth(device: torch.device, size: int) -> float:
    """Bytes read and written per second."""
    source = torch.ones(size, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * size / time_call(lambda: target.copy_(source), device)


def scattered_batch(sequences: int, queries: int, context: int) -> Batch:
    """Equal sequences, each computing its last `queries` tokens, that fill a shuffled pool."""
    tables = torch.randperm(sequences * context // BLOCK_SIZE).view(sequences, -1)
    chunks = [
        Chunk(Sequence([0] * context, block_table=table), context - queries, context)
        for table in tables.tolist()
    ]
    return flatten(chunks, BLOCK_SIZE)


def measure_attention(
    backend: Backend, shape: ModelShape, sequences: int, queries: int, context: int
) -> AttentionResult:
    def random(heads: int, length: int) -> Tensor:
        size = (sequences, length, heads, shape.head_size)
        return torch.randn(size, device=backend.device, dtype=backend.dtype)

    q = random(shape.heads, queries)
    k, v = random(shape.kv_heads, context), random(shape.kv_heads, context)
    batch = scattered_batch(sequences, queries, context).on(backend)
    blocks = batch.block_tables.flatten()
    cache = backend.allocate_cache(len(blocks), BLOCK_SIZE, shape.kv_heads, shape.head_size)
    for pool, dense in zip(cache, (k, v), strict=True):
        pool[blocks] = dense.view(pool.shape)
    flat_q = q.flatten(0, 1)
    contiguous = [x.transpose(1, 2).contiguous() for x in (q, k, v)]

    def paged() -> Tensor:
        return backend.attention(flat_q, cache, batch, shape.head_size**-0.5)

    def sdpa() -> Tensor:
        q, k, v = contiguous
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)

    require_close("Paged attention", paged(), sdpa().transpose(1, 2).flatten(0, 1).flatten(1))
    seconds, sdpa_seconds = time_call(paged, backend.device), time_call(sdpa, backend.device)
    rate = (k.nbytes + v.nbytes) / seconds
    return AttentionResult(sequences, queries, context, seconds, sdpa_seconds, rate)
