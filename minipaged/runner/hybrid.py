"""The runner for a model whose layers keep different things, in one pool of equal blocks."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from minipaged.memory.layout import tables_of
from minipaged.models.base import Model
from minipaged.models.layer_memory import KV
from minipaged.runner.graphs import GraphRunner
from minipaged.runner.mover import Mover
from minipaged.runner.placement import Place, Placement
from minipaged.runner.runner import flatten, padded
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

    It starts at the layer's place in block 0. If a block of the pool is `stride` times the size of
    its keys, it finds its part of block b at `b * stride`. So the kernels need not know.
    """

    def __init__(self, model: Model, num_blocks: int, placement: Placement) -> None:
        self.placement = placement
        super().__init__(model, num_blocks, placement.layout.block_size)
        per_dimension = self.block_size * self.backend.kv_dtype.itemsize
        self.strides = {
            group: placement.block_bytes // (kv.kv_heads * kv.head_size * per_dimension)
            for group, _, kv in placement.places
            if isinstance(kv, KV)
        }
        self.layout, self.bytes_per_block = placement.layout, placement.block_bytes

    def allocate(self) -> None:
        pool = self.backend.allocate_pool(self.num_blocks, self.placement.block_bytes // 4)
        self.caches = [self._view(pool, place) for place in self.placement.places]
        self.mover = Mover(self.backend, [pool])

    def _view(self, pool: Array, place: Place) -> Any:
        if not isinstance(kv := place.memory, KV):
            return StateCache(pool, place.offset)
        raw = torch.as_tensor(pool).flatten().view(torch.uint8)[place.offset :]
        views = []
        for array in self.backend.allocate_cache(1, self.block_size, kv.kv_heads, kv.head_size):
            one = torch.as_tensor(array)  # a block of keys, or of values, as the back end has it
            whole = raw[: len(raw) - len(raw) % one.nbytes].view(one.dtype)
            views.append(self.backend.array(whole.view(-1, *one.shape[1:])))
            raw = raw[one.nbytes :]  # the values follow the keys
        return KVCache(*views)

    def batches(self, chunks: list[Chunk]) -> list[Batch]:
        """One for each group, and then one for the states."""
        plain = flatten(chunks, self.block_size)
        batches = [self._of_group(group, plain, chunks) for group in range(len(self.strides))]
        return [*batches, state_batch(plain, chunks)] if self.layout.state_blocks else batches

    def _of_group(self, group: int, plain: Batch, chunks: list[Chunk]) -> Batch:
        """To attention, a sequence begins at the first block that its window reaches."""
        window, size, tables, skipped = self.layout.windows[group], self.block_size, [], []
        for chunk in chunks:
            skipped.append(self.layout.first_needed(window, chunk.start))
            table = tables_of(chunk.sequence)[group]
            tables.append(table[skipped[-1] : blocks_for(chunk.end, size)])
        block_tables = padded(tables) * self.strides[group]
        skipped_tokens = np.array(skipped) * size
        owners = np.repeat(np.arange(len(chunks)), np.diff(plain.query_starts))
        logical_blocks, offsets = np.divmod(plain.positions - skipped_tokens[owners], size)
        return plain._replace(
            slots=block_tables[owners, logical_blocks] * size + offsets,
            context_lens=plain.context_lens - skipped_tokens,
            block_tables=block_tables,
        )

    def forward(self, batches: list[Batch]) -> Array:
        of_layers = [batches[place.group] for place in self.placement.places]
        batch: Any = HybridBatch(batches[0].token_ids, batches[0].positions, of_layers)
        return self.model.forward(batch, self.caches)

    def table_widths(self, max_length: int) -> list[int]:
        layout = replace(self.layout, token_budget=self.longest_chunk)
        widths = [layout.longest_table(window, max_length) for window in layout.windows]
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
    return batch._replace(slots=slots, block_tables=padded(tables))


def make_runner(model: Model, num_blocks: int, placement: Placement) -> GraphRunner:
    if placement.layout.is_hybrid:
        return HybridRunner(model, num_blocks, placement)
    return GraphRunner(model, num_blocks, placement.layout.block_size)
