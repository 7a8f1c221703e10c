"""The back end's methods: each allocates a result and calls one kernel."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from minipaged_kernels.cpu import elementwise, formats, recurrent, rowwise
from minipaged_kernels.cpu.attention import paged_attention
from minipaged_kernels.cpu.buffers import Arena, aligned_empty, keep_freed_memory
from minipaged_kernels.cpu.experts import PackedExperts, route
from minipaged_kernels.cpu.jit import record, thread_count
from minipaged_kernels.cpu.linear import Float32Linear, PackedLinear, join_columns
from minipaged_kernels.cpu.quantized import IntegerLinear
from minipaged_kernels.cpu.sample import mask_logits, penalise, sample
from minipaged_kernels.interface import (
    Activation,
    Batch,
    Draw,
    Experts,
    Graphs,
    KVCache,
    Linear,
    Routing,
    StateCache,
)
from minipaged_kernels.matrices import Matrix, QuantizedMatrix, Stacked, StackedLinear

# Empty arrays rather than None, so that one compiled kernel serves both cases.
_NO_BIAS = np.empty(0, np.float32)
_NO_ROTATION = np.empty((0, 0), np.float32)
_NO_WINDOW = 2**40

_CACHE_FORMATS: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float16: formats.FLOAT16,
    torch.bfloat16: formats.BFLOAT16,
}


class CpuBackend:
    """Activations are float32 between operations. The options concern matmuls and the cache."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    widens_weights = False
    has_own_matmul = True
    needs_warm_up = True
    replays_everything = True

    def __init__(
        self,
        weight_dtype: torch.dtype = torch.float32,
        kv_dtype: torch.dtype = torch.float32,
        layer: type[PackedLinear] = Float32Linear,  # for matrices of floats
        gguf_layer: type[PackedLinear] | None = None,  # for those that are already quantised
    ) -> None:
        self.weight_dtype, self.kv_dtype = weight_dtype, kv_dtype
        self.layer, self.gguf_layer = layer, gguf_layer
        self.quantized, self.keeps_quantized = issubclass(layer, IntegerLinear), bool(gguf_layer)
        is_float32 = weight_dtype == kv_dtype == torch.float32 and layer is Float32Linear
        self.is_exact = is_float32 and not gguf_layer
        self.arena = Arena()
        self.threads = thread_count()
        keep_freed_memory()

    def graphs(self, longest_chunk: int) -> Graphs:
        # A spare row is not free here, and in larger steps Python hardly counts. Chunks of two,
        # such as a draft model has, seldom need more than four rows.
        most_rows = 8 if longest_chunk > 2 else 4
        return Graphs(record, sizes=tuple(range(1, most_rows + 1)), decodes_only=False)

    def array(self, data: Tensor | ndarray) -> ndarray:
        return np.ascontiguousarray(data)

    def linear(
        self, weight: Stacked, bias: Tensor | None = None, in_floats: bool = False
    ) -> Linear:
        if isinstance(weight, list):
            return StackedLinear(weight, bias, self.linear, join_columns)
        if in_floats:
            assert isinstance(weight, Tensor)
            return Float32Linear(weight, bias, self.arena)
        return self._pack(weight, self.arena, bias)

    def _pack(self, weight: Matrix, arena: Arena, bias: Tensor | None = None) -> PackedLinear:
        if isinstance(weight, QuantizedMatrix):
            assert self.gguf_layer
            return self.gguf_layer(weight, bias, arena)
        if self.weight_dtype != torch.float32:
            weight = weight.to(self.weight_dtype)
        return self.layer(weight, bias, arena)

    def allocate_cache(
        self, num_blocks: int, block_size: int, kv_heads: int, head_size: int
    ) -> KVCache:
        dtype = _CACHE_FORMATS[self.kv_dtype]
        return KVCache(
            keys=aligned_empty((num_blocks, kv_heads, head_size, block_size), dtype),
            values=aligned_empty((num_blocks, kv_heads, block_size, head_size), dtype),
        )

    def add_rms_norm(self, residual: ndarray, x: ndarray, weight: ndarray, eps: float) -> ndarray:
        out = np.empty(x.shape, np.float32)
        rowwise.add_norm(residual, x, weight, _NO_BIAS, eps, False, out)
        return out

    def add_layer_norm(
        self, residual: ndarray, x: ndarray, weight: ndarray, bias: ndarray, eps: float
    ) -> ndarray:
        out = np.empty(x.shape, np.float32)
        rowwise.add_norm(residual, x, weight, bias, eps, True, out)
        return out

    def norm_heads(self, qkv: ndarray, weight: ndarray, eps: float) -> None:
        rowwise.norm_heads(qkv, weight, eps)

    def activate(self, x: ndarray, activation: Activation, gated: bool) -> ndarray:
        rows, size = x.shape
        out = np.empty((rows, size // 2 if gated else size), np.float32)
        rowwise.activate(x, int(activation), out)
        return out

    def rotation(self, positions: ndarray, frequencies: ndarray, scale: float) -> ndarray:
        out = np.empty((len(positions), 2 * len(frequencies)), np.float32)
        rowwise.rotation(positions, frequencies, scale, out)
        return out

    def write_cache(
        self, qkv: ndarray, cache: KVCache, batch: Batch, rotation: ndarray | None = None
    ) -> ndarray:
        tokens, width = qkv.shape
        _, kv_heads, head_size, _ = cache.keys.shape
        queries = np.empty((tokens, width // head_size - 2 * kv_heads, head_size), np.float32)
        rotation = _NO_ROTATION if rotation is None else rotation
        rowwise.write_cache(qkv, rotation, batch.slots, *cache, queries)
        return queries

    def attention(
        self,
        queries: ndarray,
        cache: KVCache,
        batch: Batch,
        scale: float,
        window: int | None = None,
    ) -> ndarray:
        out = np.empty(queries.shape, np.float32)
        layout = batch.block_tables, batch.query_starts, batch.context_lens
        paged_attention(*cache, queries, *layout, scale, window or _NO_WINDOW, self.threads, out)
        return out.reshape(len(out), -1)

    def apply_repetition_penalty(
        self, logits: Tensor, token_ids: ndarray, counts: ndarray, penalties: ndarray
    ) -> None:
        penalise(logits.numpy(), token_ids, counts.cumsum(), penalties)

    def apply_token_bitmasks(self, logits: Tensor, rows: ndarray, bitmasks: ndarray) -> None:
        mask_logits(rows, bitmasks, logits.numpy())

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        tokens = np.empty(len(draws), np.int64)
        sample(logits.numpy(), np.array(draws, np.float32), tokens)
        return tokens.tolist()

    def allocate_pool(self, num_blocks: int, block_floats: int) -> ndarray:
        return aligned_empty((num_blocks, block_floats), np.float32)

    def rms_norm(self, x: ndarray, weight: ndarray, eps: float) -> ndarray:
        out = np.empty(x.shape, np.float32)
        elementwise.rms_norm(x, weight, eps, out)
        return out

    def add(self, x: ndarray, y: ndarray, x_scale: float = 1.0, y_scale: float = 1.0) -> ndarray:
        out = np.empty(x.shape, np.float32)
        elementwise.add(x, y, x_scale, y_scale, out)
        return out

    def gate(self, x: ndarray, gates: ndarray, activation: Activation) -> ndarray:
        out = np.empty(x.shape, np.float32)
        elementwise.gate(x, gates, int(activation), out)
        return out

    def soft_cap(self, logits: ndarray, cap: float) -> ndarray:
        elementwise.soft_cap(logits, cap)
        return logits

    def rotate(self, queries: ndarray, rotation: ndarray) -> ndarray:
        rowwise.rotate(queries, rotation)
        return queries.reshape(len(queries), -1, rotation.shape[1])

    def causal_conv(
        self, x: ndarray, weight: ndarray, bias: ndarray, cache: StateCache, batch: Batch
    ) -> ndarray:
        out = np.empty(x.shape, np.float32)
        recurrent.causal_conv(x, weight, bias, *_states(cache, batch), self.threads, out)
        return out

    def gated_delta_rule(
        self,
        qkv: ndarray,
        gates: ndarray,
        decay_parameters: ndarray,
        key_shape: tuple[int, int],
        cache: StateCache,
        batch: Batch,
    ) -> ndarray:
        out = np.empty((len(qkv), qkv.shape[1] - 2 * key_shape[0] * key_shape[1]), np.float32)
        inputs = qkv, gates, decay_parameters, *key_shape
        recurrent.gated_delta_rule(*inputs, *_states(cache, batch), self.threads, out)
        return out

    def route(self, logits: ndarray, routing: Routing) -> tuple[ndarray, ndarray]:
        top_k, *rule = routing
        shape = len(logits), top_k
        chosen, weights = np.empty(shape, np.int64), np.empty(shape, np.float32)
        route(logits, *rule, chosen, weights)
        return chosen, weights

    def experts(
        self, matrices: Iterable[tuple[Stacked, Matrix]], count: int, activation: Activation
    ) -> Experts:
        activate = partial(self.activate, activation=activation, gated=True)
        return PackedExperts(matrices, count, self._pack, self.arena, activate)


def _states(cache: StateCache, batch: Batch) -> recurrent.States:
    return *cache, batch.positions, batch.slots, batch.query_starts, batch.block_tables
