"""Attention with QK norm and perhaps an output gate, as Qwen3.5, LFM and Gemma 4 have it."""

from dataclasses import dataclass

from minipaged_kernels import Activation, Array, Backend, Batch, KVCache, Linear


@dataclass(kw_only=True)
class Attention:
    backend: Backend
    qkv: Linear
    head_norms: Array  # [heads, head_size], for so many of the first heads of `qkv`
    eps: float
    scale: float
    out: Linear
    window: int | None = None
    gate: Linear | None = None  # one output for each head, or for each of its dimensions
    shares_kv: bool = False  # then `qkv` gives only queries, and the cache is another layer's

    def __call__(self, x: Array, rotation: Array, cache: KVCache, batch: Batch) -> Array:
        ops, qkv = self.backend, self.qkv(x)
        ops.norm_heads(qkv, self.head_norms, self.eps)
        if self.shares_kv:
            queries = ops.rotate(qkv, rotation)
        else:
            queries = ops.write_cache(qkv, cache, batch, rotation)
        mixed = ops.attention(queries, cache, batch, self.scale, self.window)
        if self.gate:
            mixed = ops.gate(mixed, self.gate(x), Activation.SIGMOID)
        return self.out(mixed)
