"""Recurrent layers in plain PyTorch: the reference's `causal_conv` and `gated_delta_rule`.

Each runs token by token from a sequence's state, and never overwrites the state that it read.
`StateCache` says how a batch names the states.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from minipaged_kernels.interface import Batch, StateCache

Step = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # (state, row) -> (next state, output)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor, cache: StateCache, batch: Batch) -> Tensor:
    def step(earlier: Tensor, row: int) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([earlier, x[row, None].float()])  # [taps, channels]
        return inputs[1:], (inputs * weight).sum(0) + bias

    return scan(step, (len(weight) - 1, x.shape[1]), cache, batch).to(x.dtype)


def gated_delta_rule(
    qkv: Tensor,
    gates: Tensor,
    decay_parameters: Tensor,
    key_shape: tuple[int, int],
    cache: StateCache,
    batch: Batch,
) -> Tensor:
    (key_heads, key_size), heads = key_shape, decay_parameters.shape[1]
    q, k, v = qkv.float().tensor_split([key_heads * key_size, 2 * key_heads * key_size], dim=1)
    q, k = (x.unflatten(1, key_shape).repeat_interleave(heads // key_heads, 1) for x in (q, k))
    v = v.unflatten(1, (heads, -1))  # [tokens, heads, value_size]
    (b, a), (rate, bias) = gates.float().chunk(2, dim=1), decay_parameters
    beta, decay = b.sigmoid(), (-rate * F.softplus(a + bias)).exp()  # [tokens, heads]

    def step(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        """The state maps keys to values. Move what it gives for this key towards this value."""
        state = state * decay[row, :, None, None]
        delta = (v[row] - torch.einsum("hk,hkv->hv", k[row], state)) * beta[row, :, None]
        state = state + k[row, :, :, None] * delta[:, None]
        return state, torch.einsum("hk,hkv->hv", q[row], state).flatten()

    return scan(step, (heads, key_size, v.shape[2]), cache, batch).to(qkv.dtype)


def scan(step: Step, shape: tuple[int, ...], cache: StateCache, batch: Batch) -> Tensor:
    """Run `step` over every sequence's rows, and stack its outputs."""
    pool, block_floats = cache.pool, cache.pool.shape[1]
    zeros = pool.new_zeros(shape)
    floats = cache.offset + torch.arange(zeros.numel(), device=pool.device).view(shape)
    logical, offsets = floats // block_floats, floats % block_floats
    starts, slots, outputs = batch.query_starts.tolist(), batch.slots.tolist(), []
    for s, table in enumerate(batch.block_tables):
        state = pool[table[logical], offsets] if batch.positions[starts[s]] > 0 else zeros
        for row in range(starts[s], starts[s + 1]):
            state, output = step(state, row)
            outputs.append(output)
            if slots[row] >= 0:
                pool[table[slots[row] + logical], offsets] = state
    return torch.stack(outputs)
