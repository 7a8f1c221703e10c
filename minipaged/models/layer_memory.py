"""What a layer keeps from one step to the next."""

from typing import NamedTuple


class KV(NamedTuple):
    """Keys and values: of every token, or of the last `window`."""

    kv_heads: int
    head_size: int
    window: int | None = None


class SharedKV(NamedTuple):
    """Nothing: it attends to the keys and values of an earlier layer."""

    layer: int


class State(NamedTuple):
    """A recurrent layer's summary of all its tokens, of a fixed size. Always float32."""

    floats: int


LayerMemory = KV | SharedKV | State
