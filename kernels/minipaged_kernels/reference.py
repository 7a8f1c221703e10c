"""Every operation in plain PyTorch, on any device: slow, short, and what the others must equal."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from minipaged_kernels import recurrent
from minipaged_kernels.experts import LoopedExperts, route
from minipaged_kernels.interface import Activation, Batch, Draw, Experts, Graphs, KVCache, Linear
from minipaged_kernels.matrices import Matrix, QuantizedMatrix, Stacked, StackedLinear
from minipaged_kernels.quantization import QuantizedLinear, dequantize, quantize

QUERIES_AT_ONCE = 128  # the scores of a whole long prompt would take gigabytes
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.RELU: F.relu,
    Activation.SIGMOID: F.sigmoid,
    Activation.IDENTITY: torch.clone,
}


class DenseLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def lookup(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class GgufLinear:
    """The file's exact values, times rows that are rounded to int8. It saves memory, not time."""

    def __init__(self, weight: QuantizedMatrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.dtype = replace(weight, data=weight.data.copy()), dtype
        self.bias = None if bias is None else bias.to(torch.float32, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        rounded = dequantize(*quantize(x), x.shape[1])
        return F.linear(rounded, self.weight.float(), self.bias).to(self.dtype)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float().to(self.dtype)


class ReferenceBackend:
    name = "reference"
    widens_weights = True
    needs_warm_up = False
    replays_everything = False

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kv_dtype: torch.dtype | None = None,
        quantized: bool = False,
        keeps_quantized: bool = False,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        self.quantized = quantized
        self.keeps_quantized = keeps_quantized
        self.has_own_matmul = quantized or keeps_quantized
        self.is_exact = min(dtype.itemsize, self.kv_dtype.itemsize) >= 4 and not self.has_own_matmul
        self._wide = torch.promote_types(dtype, torch.float32)  # 16 bits are too few for sums

    def graphs(self, longest_chunk: int) -> Graphs | None:
        return None

    def array(self, data: Tensor | ndarray) -> Tensor:
        tensor = torch.as_tensor(data)
        if self.device.type == "cuda" and tensor.is_cpu:
            # From pinned memory the copy need not be waited for. Each gets a buffer of its own,
            # which torch does not reuse until the copy is done.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def linear(
        self, weight: Stacked, bias: Tensor | None = None, in_floats: bool = False
    ) -> Linear:
        if isinstance(weight, list):
            return StackedLinear(weight, bias, self.linear, partial(torch.cat, dim=1))
        if isinstance(weight, QuantizedMatrix):
            return GgufLinear(weight, bias, self.dtype)
        if self.quantized and not in_floats:
            return QuantizedLinear(weight, bias, self.dtype)
        copy = partial(Tensor.to, device=self.device, dtype=self.dtype, copy=True)
        return DenseLinear(copy(weight), None if bias is None else copy(bias))

    def allocate_cache(
        self, num_blocks: int, block_size: int, kv_heads: int, head_size: int
    ) -> KVCache:
        shape = (num_blocks, block_size, kv_heads, head_size)
        keys = torch.empty(shape, device=self.device, dtype=self.kv_dtype)
        return KVCache(keys, torch.empty_like(keys))

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return self._rms_norm(residual, weight, eps)

    def add_layer_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        residual += x
        return F.layer_norm(residual, weight.shape, weight, bias, eps)

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        heads = qkv[:, : weight.numel()].unflatten(1, weight.shape)
        heads.copy_(self._rms_norm(heads, weight, eps))

    def _rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.to(self._wide)
        return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)).to(self.dtype) * weight

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if gated:
            gate, up = x.chunk(2, dim=-1)
            return self.activate(gate, activation, gated=False) * up
        return ACTIVATIONS[activation](x)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        # Never in 16 bits: bfloat16 cannot tell position 4,001 from 4,000.
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def write_cache(
        self, qkv: Tensor, cache: KVCache, batch: Batch, rotation: Tensor | None = None
    ) -> Tensor:
        kv_heads, head_size = cache.keys.shape[2:]
        heads = qkv.view(len(qkv), -1, head_size)
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if rotation is not None:
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        # With blocks and offsets flattened into one axis, a slot is an index.
        cache.keys.flatten(0, 1)[batch.slots] = narrow(keys, self.kv_dtype)
        cache.values.flatten(0, 1)[batch.slots] = narrow(values, self.kv_dtype)
        return queries

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        _, block_size, kv_heads, _ = cache.keys.shape
        starts = batch.query_starts.tolist()
        outputs = []
        for s, length in enumerate(batch.context_lens.tolist()):
            # Gather the scattered blocks into dense K and V: the copy that real kernels avoid.
            stored = torch.arange(length, device=self.device)
            where = batch.block_tables[s, stored // block_size], stored % block_size
            k = cache.keys[where].to(self._wide)  # [keys, kv_heads, head_size]
            v = cache.values[where].to(self._wide)
            for first in range(starts[s], starts[s + 1], QUERIES_AT_ONCE):
                rows = slice(first, min(first + QUERIES_AT_ONCE, starts[s + 1]))
                q = queries[rows].unflatten(1, (kv_heads, -1)).to(self._wide)  # g share a KV head
                own = stored[length - starts[s + 1] + first :][: len(q)]  # the last keys are theirs
                distance = own[:, None] - stored  # [queries, keys]
                masked = (distance < 0) | (distance >= (window or length))
                scores = torch.einsum("qhgd,khd->hgqk", q, k) * scale
                weights = scores.masked_fill(masked, -torch.inf).softmax(-1)
                outputs.append(torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1))
        return torch.cat(outputs).to(self.dtype)

    def apply_repetition_penalty(
        self, logits: Tensor, token_ids: Tensor, counts: Tensor, penalties: Tensor
    ) -> None:
        rows = torch.repeat_interleave(counts, output_size=len(token_ids))
        seen, penalty = logits[rows, token_ids], penalties[rows]
        logits[rows, token_ids] = torch.where(seen < 0, seen * penalty, seen / penalty)

    def apply_token_bitmasks(self, logits: Tensor, rows: Tensor, bitmasks: Tensor) -> None:
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = (bitmasks[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
        logits[rows] = logits[rows].masked_fill_(bits == 0, -torch.inf)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        best, tokens = logits.max(-1)
        if any(draw.temperature for draw in draws):
            settings = self.array(np.array(draws, np.float32))
            temperature, top_k, top_p, min_p, uniform = settings.split(1, dim=1)
            weights = ((logits - best[:, None]) / temperature).exp()  # the best token weighs 1
            if limits := [d.top_k for d in draws if d.top_k < logits.shape[1] or d.top_p < 1]:
                weights = keep_top(logits, weights, top_k.long(), top_p, max(limits))
            weights = weights * (weights >= min_p)

            # Lay the weights end to end, and see on which one the random point falls.
            ends = weights.cumsum(-1, dtype=torch.float64)
            drawn = ((ends > uniform * ends[:, -1:]) & (weights > 0)).byte().argmax(-1)
            tokens = torch.where((temperature[:, 0] == 0) | best.isinf(), tokens, drawn)
        return torch.where(best > -torch.inf, tokens, -1).tolist()

    def allocate_pool(self, num_blocks: int, block_floats: int) -> Tensor:
        return torch.empty(num_blocks, block_floats, device=self.device, dtype=torch.float32)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._rms_norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1)

    def add(self, x: Tensor, y: Tensor, x_scale: float = 1.0, y_scale: float = 1.0) -> Tensor:
        return x * x_scale + y * y_scale

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        factors = self.activate(gates, activation, gated=False)
        return (x.unflatten(1, (gates.shape[1], -1)) * factors[:, :, None]).flatten(1)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(logits / cap)

    def rotate(self, queries: Tensor, rotation: Tensor) -> Tensor:
        return rotate(queries.unflatten(1, (-1, rotation.shape[1])), rotation)

    causal_conv = staticmethod(recurrent.causal_conv)
    gated_delta_rule = staticmethod(recurrent.gated_delta_rule)
    route = staticmethod(route)

    def experts(
        self, matrices: Iterable[tuple[Stacked, Matrix]], count: int, activation: Activation
    ) -> Experts:
        layers = [(self.linear(gate_up), self.linear(down)) for gate_up, down in matrices]
        return LoopedExperts(layers, partial(self.activate, activation=activation, gated=True))


def keep_top(logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor, most: int) -> Tensor:
    """Top-k, then top-p. Each sets a floor under the logits, so ties stay together.

    Only the best `most` are ranked. A row with a larger `top_k` has no limit of either kind.
    """
    ranked, order = logits.topk(most)
    weights = weights * ((logits >= ranked.gather(1, top_k.clamp(max=most) - 1)) | (top_k > most))
    mass = weights.gather(1, order).cumsum(-1)
    last = (mass[:, :-1] < top_p * weights.sum(-1, keepdim=True)).sum(-1, keepdim=True)
    return weights * ((logits >= ranked.gather(1, last)) | (top_p >= 1))


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Float16 ends at 65,504. An infinite key or value would make attention NaN."""
    if dtype == torch.float16:
        return x.to(dtype).clamp(-65504, 65504)
    return x.to(dtype)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """RoPE: turn each pair (x[i], x[i + half]) by its angle. [tokens, heads, head_size]."""
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    x, y = heads.chunk(2, dim=-1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1).to(heads.dtype)
