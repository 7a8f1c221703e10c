"""The runner for a model whose layers keep different things, in one pool of equal blocks."""

from typing import Any, NamedTuple

import numpy as np
import torch

from minipaged.memory.layout import NO_BLOCK, tables_of
from minipaged.models.base import Model
from minipaged.models.layer_memory import KV
from minipaged.runner.graphs import GraphRunner
from minipaged.runner.mover import Mover
from minipaged.runner.placement import Place, Placement
from minipaged.runner.runner import flatten
from minipaged.sequence import Chunk, blocks_for
from minipaged_kernels import Array, Batch, KVCache, StateCache


class HybridBatch(NamedTuple):
    """To a model, a `Batch` whose slots and tables depend on the layer."""

    token_ids: Array
    positions: Array
    of_layers: list[Batch]

    def for_layer(self, index: int) -> Batch:
        return self.of_layers[index]


class HybridRunner(GraphRunner):
    """A layer's cache is a view of the whole pool, cut into blocks of that layer's own size.

    It starts at the layer's place in block 0. If a block of the pool is `stride` times as large,
    the layer finds its part of block b at `b * stride`. So the kernels need know nothing of this.
    """

    def __init__(self, model: Model, num_blocks: int, placement: Placement) -> None:
        self.placement = placement
        self.strides: dict[int, int] = {}  # by group
        super().__init__(model, num_blocks, placement.layout.block_size)
        self.layout, self.bytes_per_block = placement.layout, placement.block_bytes

    def allocate(self) -> None:
        pool = self.backend.allocate_pool(self.num_blocks, self.placement.block_bytes // 4)
        self.caches = [self._view(pool, place) for place in self.placement.places]
        self.mover = Mover(self.backend, [pool])

    def _view(self, pool: Array, place: Place) -> Any:
        if not isinstance(kv := place.memory, KV):
            return StateCache(pool, place.offset)
        raw, views = torch.as_tensor(pool).flatten().view(torch.uint8)[place.offset :], []
        for array in self.backend.allocate_cache(1, self.block_size, kv.kv_heads, kv.head_size):
            one = torch.as_tensor(array)  # a block of keys, or of values, as the back end has it
            whole = raw[: len(raw) - len(raw) % one.nbytes].view(one.dtype)
            views.append(self.backend.array(whole.view(-1, *one.shape[1:])))
            raw, self.strides[place.group] = (
                raw[one.nbytes :],
                self.placement.block_bytes // one.nbytes,
            )
        return KVCache(*views)

    def batches(self, chunks: list[Chunk]) -> list[Batch]:
        """One for each group, and then one for the states."""
        batches, size = [], self.block_size
        for group, tables in enumerate(zip(*(tables_of(c.sequence) for c in chunks), strict=True)):
            batch, stride = flatten(chunks, size, tables), self.strides[group]
            blocks, offsets = np.divmod(batch.slots, size)
            block_tables = np.where(batch.block_tables == NO_BLOCK, 0, batch.block_tables) * stride
            slots = blocks * stride * size + offsets
            batches.append(batch._replace(slots=slots, block_tables=block_tables))
        if self.layout.state_blocks:
            batches.append(state_batch(batches[0], chunks))
        return batches

    def forward(self, batches: list[Batch]) -> Array:
        of_layers = [batches[place.group] for place in self.placement.places]
        batch: Any = HybridBatch(batches[0].token_ids, batches[0].positions, of_layers)
        return self.model.forward(batch, self.caches)

    def table_widths(self, max_length: int) -> list[int]:
        """A window's table is as long as any: a block that is given back leaves a gap."""
        widths = [blocks_for(max_length, self.block_size)] * len(self.layout.windows)
        states = (1 + self.longest_chunk) * self.layout.state_blocks
        return [*widths, states] if states else widths


def state_batch(batch: Batch, chunks: list[Chunk]) -> Batch:
    """In the form that `StateCache` describes. With states of two blocks, a decode and a prompt
    of three tokens that takes a snapshot after its second give:

    block_tables  [[7, 2,  4, 9,  _, _], [5, 6,  0, 1,  3, 8]]
    slots         [2,  -1, 2, 4]
    """
    slots, tables = np.full_like(batch.slots, -1), []
    for chunk, first_row in zip(chunks, batch.query_starts.tolist(), strict=False):
        table = list(chunk.sequence.states[chunk.start])
        for position, state in chunk.sequence.states.items():
            if chunk.start < position <= chunk.end:
                slots[first_row + position - 1 - chunk.start] = len(table)
                table += state
        tables.append(table)
    width = max(map(len, tables))
    padded = [table + [0] * (width - len(table)) for table in tables]
    return batch._replace(slots=slots, block_tables=np.array(padded, np.int64))


def make_runner(model: Model, num_blocks: int, placement: Placement) -> GraphRunner:
    if placement.layout.is_hybrid:
        return HybridRunner(model, num_blocks, placement)
    return GraphRunner(model, num_blocks, placement.layout.block_size)
