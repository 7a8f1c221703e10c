"""What a model may ask of a back end. `reference.py` is the specification of each operation."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """One step's tokens from all sequences, laid end to end with no padding.

    Sequence `s` owns rows `query_starts[s]` to `query_starts[s + 1]`. They are the last of its
    `context_lens[s]` tokens; the K/V of the earlier ones is already in the cache. All int64.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] each token's index in its own sequence
    slots: Tensor  # [tokens] where its K/V goes: block * block_size + offset in the block
    query_starts: Tensor  # [sequences + 1]
    context_lens: Tensor  # [sequences]
    block_tables: Tensor  # [sequences, most blocks] logical block -> physical block


class KVCache(NamedTuple):
    """One layer's keys and values. Axis 0 is the block; the back end chooses the other axes."""

    keys: Tensor
    values: Tensor


class Draws(NamedTuple):
    """How to draw one token from each row of logits. Each is [rows], float32."""

    temperature: Tensor  # 0 takes the best token
    top_k: Tensor  # the vocabulary's size for no limit
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor  # the random number, in [0, 1)


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3


class Linear(Protocol):
    """A weight matrix [outputs, inputs] and its bias, stored as the back end likes."""

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]."""

    def lookup(self, ids: Tensor) -> Tensor:
        """Rows of the matrix, [ids, inputs]: so a tied embedding and head are stored once."""


class Backend(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype  # of activations, norm weights and the cache

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Copy a checkpoint's matrix [outputs, inputs] into this back end's form."""

    def allocate_cache(
        self, num_blocks: int, block_size: int, kv_heads: int, head_size: int
    ) -> KVCache:
        """One layer's cache. It is not cleared: a slot never written may hold NaN."""

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` into `residual` in place, and return the normalised sum. [tokens, hidden]."""

    def add_layer_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        """As `add_rms_norm`, but with the mean subtracted and a bias added."""

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        """RMS-normalise the query and key heads in place. `weight` is [those heads, head_size]."""

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """`activation(x)`, or if gated `activation(left half of x) * right half`."""

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """RoPE's cosines, then its sines: [tokens, head_size], always float32."""

    def write_cache(
        self, qkv: Tensor, cache: KVCache, batch: Batch, rotation: Tensor | None = None
    ) -> Tensor:
        """Rotate queries and keys, store keys and values in their slots, return the queries.

        [tokens, (heads + 2 * kv_heads) * head_size] -> [tokens, heads, head_size].
        """

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        """Causal attention through the block tables, over at most the last `window` keys.

        [tokens, heads, head_size] -> [tokens, heads * head_size].
        """

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One token for each row of float32 logits; -1 for a row with NaN, or with only -inf."""
