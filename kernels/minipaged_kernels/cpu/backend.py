"""Tensors in, tensors out: this file allocates results and hands NumPy views to the kernels."""

import numpy as np
import torch
from torch import Tensor

from minipaged_kernels.cpu import rowwise
from minipaged_kernels.cpu.attention import paged_attention
from minipaged_kernels.cpu.buffers import aligned_empty
from minipaged_kernels.cpu.jit import thread_count
from minipaged_kernels.cpu.matmul import PackedLinear
from minipaged_kernels.cpu.sample import sample
from minipaged_kernels.interface import Activation, Batch, Draws, KVCache, Linear

# Empty arrays rather than None, so that one compiled kernel serves both cases.
_NO_BIAS = np.empty(0, np.float32)
_NO_ROTATION = np.empty((0, 0), np.float32)
_NO_WINDOW = 2**40


class CpuBackend:
    """Arithmetic and the cache are float32. A 16-bit `weight_dtype` rounds the matrices only."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, weight_dtype: torch.dtype = torch.float32) -> None:
        self.weight_dtype = weight_dtype
        self.threads = thread_count()

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if self.weight_dtype != torch.float32:
            weight = weight.to(self.weight_dtype)
        return PackedLinear(weight, bias)

    def allocate_cache(
        self, num_blocks: int, block_size: int, kv_heads: int, head_size: int
    ) -> KVCache:
        keys = aligned_empty((num_blocks, kv_heads, head_size, block_size), np.float32)
        values = aligned_empty((num_blocks, kv_heads, block_size, head_size), np.float32)
        return KVCache(torch.from_numpy(keys), torch.from_numpy(values))

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        rowwise.add_norm(residual.numpy(), x.numpy(), weight.numpy(), _NO_BIAS, eps, out)
        return torch.from_numpy(out)

    def add_layer_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        out = np.empty(x.shape, np.float32)
        rowwise.add_norm(residual.numpy(), x.numpy(), weight.numpy(), bias.numpy(), eps, out)
        return torch.from_numpy(out)

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        rowwise.norm_heads(qkv.numpy(), weight.numpy(), eps)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        rows, size = x.shape
        out = np.empty((rows, size // 2 if gated else size), np.float32)
        rowwise.activate(x.numpy(), int(activation), out)
        return torch.from_numpy(out)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = np.empty((len(positions), 2 * len(frequencies)), np.float32)
        rowwise.rotation(positions.numpy(), frequencies.numpy(), scale, out)
        return torch.from_numpy(out)

    def write_cache(
        self, qkv: Tensor, cache: KVCache, batch: Batch, rotation: Tensor | None = None
    ) -> Tensor:
        rows, keys, values = qkv.numpy(), cache.keys.numpy(), cache.values.numpy()
        _, kv_heads, head_size, _ = keys.shape
        heads = rows.shape[1] // head_size - 2 * kv_heads
        queries = np.empty((len(rows), heads, head_size), np.float32)
        angles = _NO_ROTATION if rotation is None else rotation.numpy()
        rowwise.write_cache(rows, angles, batch.slots.numpy(), keys, values, queries)
        return torch.from_numpy(queries)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        out = np.empty(queries.shape, np.float32)
        paged_attention(
            queries.numpy(),
            cache.keys.numpy(),
            cache.values.numpy(),
            batch.block_tables.numpy(),
            batch.query_starts.numpy(),
            batch.context_lens.numpy(),
            scale,
            window or _NO_WINDOW,
            self.threads,
            out,
        )
        return torch.from_numpy(out.reshape(len(out), -1))

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = np.empty(len(logits), np.int64)
        sample(logits.numpy(), *(column.numpy() for column in draws), tokens)
        return torch.from_numpy(tokens)
