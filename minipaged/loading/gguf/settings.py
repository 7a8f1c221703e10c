"""What a GGUF file says of its architecture. Each key is honoured, harmless, or refused."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from minipaged import checks
from minipaged.loading.gguf.parts import Parts

LARGEST_SIZE, MOST_LAYERS = 2**20, 1024
# These follow from the tensors, or matter only for images or in training.
HARMLESS = re.compile(
    r"vocab_size|rope\.(dimension_sections|scaling\.(finetuned|original_context_length))"
)
# Keys that we do not read, and the values at which they do nothing.
NEUTRAL: dict[str, list[Any]] = {
    "attention.causal": [True],
    "attention.sliding_window": [0],
    "expert_count": [0],
    "expert_used_count": [0],
    "expert_group_count": [0],
    "expert_group_used_count": [0],
    "pooling_type": [0],
    "rope.scaling.attn_factor": [1],
    "rope.scaling.factor": [0, 1],
    "rope.scaling.type": ["none", "linear"],
    "rope.scaling.yarn_ext_factor": [1],
    "tensor_data_layout": ["reference", "Meta AI original pth"],
}
ROTATED = "prism.hadamard."  # such weights need their inputs rotated too
CAUSES = {
    "attention.causal": "It is an encoder",
    "pooling_type": "It makes embeddings or ranks texts",
    "expert_count": "It is a mixture of experts of a kind that is not supported",
}


class Settings:
    """Keys go without their prefix: "block_count", for "llama.block_count"."""

    def __init__(self, parts: Parts, architecture: str) -> None:
        self.parts, self.architecture, self.prefix = parts, architecture, f"{architecture}."
        self.unread = {
            key.removeprefix(self.prefix): value
            for key, value in parts.metadata.items()
            if key.startswith((self.prefix, ROTATED))
        }
        # Some models end with layers that guess later tokens. We do not run those.
        self.blocks = self.integer("block_count", high=MOST_LAYERS)
        self.layers = self.blocks - self.integer("nextn_predict_layers", 0, 0, self.blocks - 1)

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.parts.metadata

    def get(self, key: str, default: Any = None) -> Any:
        """With no default, the key must be there."""
        if default is None and key not in self:
            raise ValueError(f"It lacks {self.prefix + key}.")
        self.unread.pop(key, None)
        return self.parts.metadata.get(self.prefix + key, default)

    def integer(
        self, key: str, default: int | None = None, low: int = 1, high: int = LARGEST_SIZE
    ) -> int:
        return checks.integer(self.prefix + key, self.get(key, default), low, high)

    def number(self, key: str, default: float | None = None, low: float = 0) -> float:
        return checks.number(self.prefix + key, self.get(key, default), low)

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """The file has one number for all layers, or a list."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * self.blocks
        return [
            checks.integer(self.prefix + key, n, 0, LARGEST_SIZE) for n in self._cut(key, values)
        ]

    def flags(self, key: str) -> list[bool]:
        """One for each layer."""
        values = self._cut(key, self.get(key))
        for value in values:
            checks.one_of(self.prefix + key, value, [True, False])
        return [bool(value) for value in values]

    def same(self, key: str, values: list[int]) -> int:
        if len(set(values)) != 1 or not values[0]:
            checks.reject(self.prefix + key, "the same, and not 0, in layers of one type", values)
        return values[0]

    def require(self, key: str, value: Any) -> None:
        """If it is there, it must say what we do anyway."""
        checks.one_of(self.prefix + key, self.get(key, value), [value])

    def optional(self, read: Callable[[str], Any], **keys: str) -> dict[str, Any]:
        """The values of those keys that are there, under other names."""
        return {name: read(key) for name, key in keys.items() if key in self}

    def has_tensor(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.parts.tensors)

    def matrix_shape(self, name: str) -> tuple[int, ...]:
        tensor = self.parts.tensors.get(name)
        if tensor is None or len(tensor.shape) != 2:
            raise ValueError(f"It has no matrix {name!r}.")
        return tensor.shape

    def vector(self, name: str, size: int) -> list[float] | None:
        if (tensor := self.parts.tensors.get(name)) is None:
            return None
        if (tensor.type, tensor.shape) != ("F32", (size,)):
            raise ValueError(f"Tensor {name!r} must hold {size} numbers of type F32.")
        return np.frombuffer(self.parts.read_small(tensor), "<f4").tolist()

    def refuse_unread(self) -> None:
        for key, value in self.unread.items():
            if not HARMLESS.fullmatch(key) and value not in NEUTRAL.get(key, []):
                cause = CAUSES.get(key, "Its arithmetic may not be one that we support")
                full = self.prefix + key if key in self else key
                raise ValueError(f"{cause}: it has {full} = {value!r:.60}.")

    def _cut(self, key: str, values: Any) -> list[Any]:
        if not isinstance(values, list) or len(values) != self.blocks:
            checks.reject(self.prefix + key, "a list with an entry for each layer", values)
        return values[: self.layers]
