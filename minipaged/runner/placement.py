"""Where each layer's memory lies in a pool of equal blocks."""

import math
from collections import Counter
from typing import NamedTuple

import torch

from minipaged.memory.layout import Layout
from minipaged.models.base import ModelShape
from minipaged.models.layer_memory import KV, LayerMemory, SharedKV, State

MOST_PADDING = 1.1  # larger blocks mean fewer tables, but a group may not fill its own


class Place(NamedTuple):
    group: int  # which of a step's batches is the layer's. The last is for states
    offset: int  # for K/V, in bytes into a block; for a state, in floats into the whole state
    memory: KV | State


class Placement(NamedTuple):
    layout: Layout
    block_bytes: int
    places: list[Place]  # for each layer, if the layout is hybrid

    @property
    def bytes_per_token(self) -> int:
        """While it is inside every window."""
        return len(self.layout.windows) * self.block_bytes // self.layout.block_size


def place_layers(
    shape: ModelShape, kv_dtype: torch.dtype, block_size: int, max_model_len: int, token_budget: int
) -> Placement:
    memories = [within(each, max_model_len) for each in shape.memories]
    if all(isinstance(each, KV) and each.window is None for each in memories):
        return Placement(Layout(block_size), block_size * shape.kv_bytes_per_token(kv_dtype), [])

    counts = Counter(each for each in memories if isinstance(each, KV))
    sizes = {kv: 2 * block_size * kv.kv_heads * kv.head_size * kv_dtype.itemsize for kv in counts}
    block_bytes = choose_block_bytes(counts, sizes)
    places: dict[int, Place] = {}
    windows: list[int | None] = []
    for kv in sorted(counts, key=lambda kv: kv.window is not None):
        layers = [index for index, each in enumerate(memories) if each == kv]
        for number, index in enumerate(layers):
            if (offset := number * sizes[kv] % block_bytes) == 0:
                windows.append(kv.window)
            places[index] = Place(len(windows) - 1, offset, kv)
    state_floats = 0
    for index, each in enumerate(memories):
        if isinstance(each, SharedKV):
            places[index] = places[each.layer]
        elif isinstance(each, State):
            places[index] = Place(len(windows), state_floats, each)
            state_floats += each.floats
    state_blocks = 0
    if any(isinstance(each, State) for each in memories):
        state_blocks = max(1, math.ceil(4 * state_floats / block_bytes))  # one tap keeps nothing
    layout = Layout(block_size, tuple(windows), state_blocks, token_budget, is_hybrid=True)
    return Placement(layout, block_bytes, [places[index] for index in range(len(memories))])


def within(memory: LayerMemory, max_model_len: int) -> LayerMemory:
    """A window that no sequence can outgrow is none."""
    if isinstance(memory, KV) and memory.window and memory.window >= max_model_len:
        return memory._replace(window=None)
    return memory


def choose_block_bytes(counts: Counter[KV], sizes: dict[KV, int]) -> int:
    """A group has layers of one kind. Every layer's size divides a block's: see `HybridRunner`."""
    unit = math.lcm(*sizes.values())
    totals = {kv: counts[kv] * sizes[kv] for kv in counts}
    for block_bytes in range(math.ceil(max(totals.values()) / unit) * unit, unit, -unit):
        padding = {kv: -total % block_bytes for kv, total in totals.items()}
        # Padding in a full layer's group would grow with the sequence.
        is_bounded = not any(padding[kv] for kv in counts if kv.window is None)
        if is_bounded and sum(padding.values()) <= (MOST_PADDING - 1) * sum(totals.values()):
            return block_bytes
    return unit
