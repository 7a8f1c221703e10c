"""What the runner needs from a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    # (kv_heads, head_size) for each layer, where they differ as in Gemma 4.
    per_layer: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_config(cls, config: Any) -> "ModelShape":
        if layers_differ(config):
            shapes = [cls.from_config(each) for each in config.per_layer_config]
            return replace(shapes[0], per_layer=tuple((s.kv_heads, s.head_size) for s in shapes))
        heads = checks.integer("num_attention_heads", config.num_attention_heads, 1)
        kv_heads = declared_option(config, "num_key_value_heads") or heads
        if heads % kv_heads:
            checks.reject("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        head_size = config.hidden_size // heads
        # Other families read head_dim even where their config does not declare it.
        if config.model_type != "gpt2":
            head_size = getattr(config, "head_dim", None) or head_size
        layers = checks.integer("num_hidden_layers", config.num_hidden_layers, 1)
        return cls(layers, heads, kv_heads, head_size, config.hidden_size, config.vocab_size)

    @property
    def kv_shapes(self) -> tuple[tuple[int, int], ...]:
        """(kv_heads, head_size) for each layer."""
        return self.per_layer or ((self.kv_heads, self.head_size),) * self.layers

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        """A key and a value, for each KV head of each layer."""
        return 2 * sum(heads * size for heads, size in self.kv_shapes) * dtype.itemsize


class Model(Protocol):
    shape: ModelShape
    backend: Backend

    @property
    def head(self) -> Callable[[Array], Array]:
        """Hidden states -> logits."""

    def forward(self, batch: Batch, caches: list[KVCache]) -> Array:
        """Store the batch's K/V in each layer's cache. Returns hidden states [tokens, hidden]."""


def layers_differ(config: Any) -> bool:
    return bool(getattr(config, "per_layer_attributes", None))


def declared_option(config: Any, option: str) -> Any:
    """None for a stray key: a config keeps whatever its file holds, even if no code reads it."""
    if (value := getattr(config, option, None)) is None:
        return None
    kind = type(config)
    is_declared = hasattr(kind, option) or hasattr(kind(), option)
    return value if is_declared else None


def read_activation(config: Any, option: str) -> Activation:
    checks.one_of(f"The model's {option}", getattr(config, option), _ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, option)]
