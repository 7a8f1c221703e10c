"""What a model may ask of a back end. `reference.py` is the specification of each operation."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from minipaged_kernels.matrices import Matrix, Stacked

# What a back end computes on: a tensor, or on the CPU path a NumPy array, where converting at
# every operation would take a sixth of a decode step. Models only pass these along.
# `Backend.array` makes one, and `torch.as_tensor` views one, without a copy.
Array = Any
Forward = Callable[[], Array]  # a pass through the model, on arrays that are already chosen


def zeros_like(x: Array) -> Array:
    return torch.zeros_like(x) if torch.is_tensor(x) else np.zeros_like(x)


class Batch(NamedTuple):
    """One step's tokens from all sequences, laid end to end with no padding.

    Sequence `s` owns rows `query_starts[s]` to `query_starts[s + 1]`. They are the last of its
    `context_lens[s]` tokens; the K/V of the earlier ones is already in the cache. All int64.
    """

    token_ids: Array  # [tokens]
    positions: Array  # [tokens] each token's index in its own sequence
    slots: Array  # [tokens] where its K/V goes: block * block_size + offset in the block
    query_starts: Array  # [sequences + 1]
    context_lens: Array  # [sequences]
    block_tables: Array  # [sequences, most blocks] logical block -> physical block

    def on(self, backend: "Backend") -> "Batch":
        return Batch(*map(backend.array, self))

    def for_layer(self, index: int) -> "Batch":
        """The same for all, unless a model's layers keep different things."""
        return self


class KVCache(NamedTuple):
    """One layer's keys and values. Axis 0 is the block; the back end chooses the other axes."""

    keys: Array
    values: Array


class StateCache(NamedTuple):
    """Where a recurrent layer keeps its part of each state.

    A state is paged: its float i is `pool[table[i // block_floats], i % block_floats]`. In such a
    layer's batch, a block table begins with the blocks of the state that its sequence starts from.
    At position 0 that is not read, and zeros stand in. The states to write follow in the same
    table. A token's slot is the column at which the state after it begins, or -1 for none.
    """

    pool: Array  # float32 [blocks, block_floats]
    offset: int  # the layer's first float in a state


class Draw(NamedTuple):
    """How to draw one token from one row of logits."""

    temperature: float  # 0 takes the best token
    top_k: int  # the vocabulary's size for no limit
    top_p: float
    min_p: float
    uniform: float  # the random number, in [0, 1)


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    SIGMOID = 4
    IDENTITY = 5


class Linear(Protocol):
    """A weight matrix [outputs, inputs] and its bias, stored as the back end likes."""

    def __call__(self, x: Array) -> Array:
        """[tokens, inputs] -> [tokens, outputs]."""

    def lookup(self, ids: Array) -> Array:
        """Rows of the matrix, [ids, inputs]: so a tied embedding and head are stored once."""


class Routing(NamedTuple):
    """How a router's logits choose experts, and weigh them."""

    top_k: int
    uses_sigmoid: bool  # for the scores. If not, softmax
    bias: Array  # float32 [experts], added to the scores for choosing, but not for weighing
    normalises: bool  # the chosen scores are divided by their sum
    scales: Array  # float32 [experts], by which the weights are then multiplied


class Experts(Protocol):
    """A layer's gated MLPs, stored as the back end likes."""

    def __call__(self, x: Array, chosen: Array, weights: Array) -> Array:
        """The weighted sum of each token's experts. `chosen` and `weights` are from `route`."""


class Graphs(NamedTuple):
    """How a back end records a pass's kernel launches, to replay them without Python."""

    record: Callable[[Forward], Forward]  # from a pass to its replay
    sizes: tuple[int, ...]  # the numbers of rows that are worth a recording, in rising order
    decodes_only: bool  # a replay takes one row for each sequence, and no longer chunks


class Backend(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype  # of activations and norm weights
    kv_dtype: torch.dtype  # of the cache
    quantized: bool  # it rounds matrices of floats to int8
    keeps_quantized: bool  # it multiplies a GGUF file's matrices as they are stored
    is_exact: bool  # nothing is rounded to fewer bits than float32's
    widens_weights: bool  # it stores a checkpoint's 16-bit weights as `dtype`, not as they are
    has_own_matmul: bool  # `linear` packs or quantises, so `torch.nn.Linear` cannot stand in
    needs_warm_up: bool  # each kernel is compiled when first called, and no check has called it
    replays_everything: bool  # its graphs can hold recurrent layers and experts too

    def graphs(self, longest_chunk: int) -> Graphs | None:
        """For steps with up to `longest_chunk` rows a sequence. None if it cannot record."""

    def array(self, data: Tensor | ndarray) -> Array:
        """The same numbers, of the same dtype, where and as this back end wants them."""

    def linear(
        self, weight: Stacked, bias: Tensor | None = None, in_floats: bool = False
    ) -> Linear:
        """Copy a checkpoint's matrix [outputs, inputs] into this back end's form.

        `in_floats` keeps a small matrix that decides much, such as a router, from being quantised.
        """

    def allocate_cache(
        self, num_blocks: int, block_size: int, kv_heads: int, head_size: int
    ) -> KVCache:
        """One layer's cache. It is not cleared: a slot never written may hold NaN."""

    def add_rms_norm(self, residual: Array, x: Array, weight: Array, eps: float) -> Array:
        """Add `x` into `residual` in place, and return the normalised sum. [tokens, hidden]."""

    def add_layer_norm(
        self, residual: Array, x: Array, weight: Array, bias: Array, eps: float
    ) -> Array:
        """As `add_rms_norm`, but with the mean subtracted and a bias added."""

    def norm_heads(self, qkv: Array, weight: Array, eps: float) -> None:
        """RMS-normalise the query and key heads in place. `weight` is [those heads, head_size]."""

    def activate(self, x: Array, activation: Activation, gated: bool) -> Array:
        """`activation(x)`, or if gated `activation(left half of x) * right half`."""

    def rotation(self, positions: Array, frequencies: Array, scale: float) -> Array:
        """RoPE's cosines, then its sines: [tokens, head_size], always float32."""

    def write_cache(
        self, qkv: Array, cache: KVCache, batch: Batch, rotation: Array | None = None
    ) -> Array:
        """Rotate queries and keys, store keys and values in their slots, return the queries.

        [tokens, (heads + 2 * kv_heads) * head_size] -> [tokens, heads, head_size].
        `qkv` may be overwritten.
        """

    def attention(
        self, queries: Array, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Array:
        """Causal attention through the block tables, over at most the last `window` keys.

        [tokens, heads, head_size] -> [tokens, heads * head_size].
        """

    def apply_repetition_penalty(
        self, logits: Tensor, token_ids: Array, counts: Array, penalties: Array
    ) -> None:
        """Lower some logits in place: divide by the row's penalty, or multiply if negative.

        `token_ids` has `counts[row]` distinct ids for each row, end to end. Both are int32.
        """

    def apply_token_bitmasks(self, logits: Tensor, rows: Array, bitmasks: Array) -> None:
        """In each of the int64 `rows`, set the logit of every token whose bit is 0 to -inf.

        `bitmasks` is uint8 [len(rows), bytes]. Token t has bit t % 8 of byte t // 8.
        """

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        """One token for each row of float32 logits; -1 for a row with NaN, or with only -inf."""

    # Llama and GPT-2 need nothing below.

    def allocate_pool(self, num_blocks: int, block_floats: int) -> Array:
        """Float32 memory for layers that keep different things to share. It is not cleared."""

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        """Normalise each run of `len(weight)` columns: a whole row, or each of its heads."""

    def add(self, x: Array, y: Array, x_scale: float = 1.0, y_scale: float = 1.0) -> Array:
        """`x * x_scale + y * y_scale`."""

    def gate(self, x: Array, gates: Array, activation: Activation) -> Array:
        """`x * activation(gates)`. With fewer gates than columns, each serves an equal run."""

    def soft_cap(self, logits: Array, cap: float) -> Array:
        """`cap * tanh(logits / cap)`. `logits` may be overwritten."""

    def rotate(self, queries: Array, rotation: Array) -> Array:
        """`write_cache` for a layer that has only queries, and reads another's K/V."""

    def causal_conv(
        self, x: Array, weight: Array, bias: Array, cache: StateCache, batch: Batch
    ) -> Array:
        """For each channel, a weighted sum over the last `taps` tokens. [tokens, channels].

        `weight` is [taps, channels], oldest first. The state has (taps - 1) * channels floats.
        """

    def gated_delta_rule(
        self,
        qkv: Array,  # [tokens, 2 * key_heads * key_size + heads * value_size], q and k normalised
        gates: Array,  # [tokens, 2 * heads]: how much to write, and then how much to forget
        decay_parameters: Array,  # float32 [2, heads]: a rate, and a bias for the second gate
        key_shape: tuple[int, int],  # (key_heads, key_size)
        cache: StateCache,  # heads * key_size * value_size floats
        batch: Batch,
    ) -> Array:
        """Gated DeltaNet's recurrence. Returns [tokens, heads * value_size]."""

    def route(self, logits: Array, routing: Routing) -> tuple[Array, Array]:
        """[tokens, experts] -> the int64 chosen and their float32 weights, [tokens, top_k]."""

    def experts(
        self, matrices: Iterable[tuple[Stacked, Matrix]], count: int, activation: Activation
    ) -> Experts:
        """Copy `count` experts in turn: gate above up [2 * inner, hidden], and down."""
