"""What the runner needs from a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from minipaged import checks
from minipaged.models.layer_memory import KV, LayerMemory
from minipaged_kernels import Activation, Array, Backend, Batch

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
    per_layer: tuple[LayerMemory, ...] = ()  # if empty, each keeps K/V for every token

    @classmethod
    def from_config(cls, config: Any) -> "ModelShape":
        if options_per_layer(config):
            shapes = [cls.from_config(each) for each in config.per_layer_config]
            return replace(shapes[0], per_layer=tuple(KV(s.kv_heads, s.head_size) for s in shapes))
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

    def with_windows(self, windows: list[int | None]) -> "ModelShape":
        pairs = zip(self.kv_shapes, windows, strict=True)
        return replace(self, per_layer=tuple(KV(*heads, window) for heads, window in pairs))

    @property
    def memories(self) -> tuple[LayerMemory, ...]:
        return self.per_layer or (KV(self.kv_heads, self.head_size),) * self.layers

    @property
    def kv_shapes(self) -> list[tuple[int, int]]:
        """(kv_heads, head_size) for each layer that stores K/V."""
        return [(each.kv_heads, each.head_size) for each in self.memories if isinstance(each, KV)]

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        """A key and a value, for each KV head of each layer that stores them."""
        return 2 * sum(heads * size for heads, size in self.kv_shapes) * dtype.itemsize


class Model(Protocol):
    shape: ModelShape
    backend: Backend

    @property
    def head(self) -> Callable[[Array], Array]:
        """Hidden states -> logits."""

    def forward(self, batch: Batch, caches: list[Any]) -> Array:
        """Store the batch's K/V in each layer's cache. Returns hidden states [tokens, hidden]."""


def options_per_layer(config: Any) -> set[str]:
    """Those whose value is not the same in every layer."""
    return set(getattr(config, "per_layer_attributes", None) or ())


def declared_option(config: Any, option: str) -> Any:
    """None for a stray key: a config keeps whatever its file holds, even if no code reads it."""
    if (value := getattr(config, option, None)) is None:
        return None
    kind = type(config)
    is_declared = hasattr(kind, option) or hasattr(kind(), option)
    return value if is_declared else None


def experts_per_token(config: Any) -> int | None:
    """None for a dense model."""
    if declared_option(config, "enable_moe_block"):
        return config.top_k_experts
    return declared_option(config, "num_experts_per_tok")


def read_activation(config: Any, option: str) -> Activation:
    checks.one_of(f"The model's {option}", getattr(config, option), _ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, option)]


def read_layer_types(config: Any, known: Iterable[str]) -> list[str]:
    kinds = list(config.layer_types or ())
    if len(kinds) != config.num_hidden_layers:
        checks.reject("The model's layer_types", "a list with an entry for each layer", kinds)
    for kind in kinds:
        checks.one_of("The model's layer_types", kind, list(known))
    if not any(kind in ("full_attention", "sliding_attention") for kind in kinds):
        raise ValueError("A model with no attention layer is not supported.")
    return kinds
