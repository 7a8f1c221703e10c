"""What the runner needs from a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from minipaged import checks
from minipaged_kernels import Activation, Array, Backend, Batch, KVCache

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


@dataclass(frozen=True)
class ModelShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    vocab_size: int

    @classmethod
    def from_config(cls, config: Any) -> "ModelShape":
        heads = checks.integer("num_attention_heads", config.num_attention_heads, 1)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        if heads % kv_heads:
            checks.reject("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        layers = checks.integer("num_hidden_layers", config.num_hidden_layers, 1)
        return cls(layers, heads, kv_heads, head_size, config.hidden_size, config.vocab_size)

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        """A key and a value, for each KV head of each layer."""
        return 2 * self.layers * self.kv_heads * self.head_size * dtype.itemsize


class Model(Protocol):
    shape: ModelShape
    backend: Backend

    @property
    def head(self) -> Callable[[Array], Array]:
        """Hidden states -> logits."""

    def forward(self, batch: Batch, caches: list[KVCache]) -> Array:
        """Store the batch's K/V in each layer's cache. Returns hidden states [tokens, hidden]."""


def read_activation(config: Any, option: str) -> Activation:
    checks.one_of(f"The model's {option}", getattr(config, option), _ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, option)]
