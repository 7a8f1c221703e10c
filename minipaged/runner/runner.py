"""A schedule becomes one flat batch, and goes through the model."""

from array import array

import numpy as np
import torch
from torch import Tensor

from minipaged.memory.layout import Layout
from minipaged.models.base import Model
from minipaged.runner.mover import Mover
from minipaged.sequence import Chunk
from minipaged_kernels import Array, Batch


class Runner:
    """Owns the KV cache tensors. The block numbers in a block table index their first axis."""

    def __init__(self, model: Model, num_blocks: int, block_size: int) -> None:
        self.model = model
        self.backend = model.backend
        self.num_blocks = num_blocks
        self.block_size, self.layout = block_size, Layout(block_size)
        self.bytes_per_block = block_size * model.shape.kv_bytes_per_token(self.backend.kv_dtype)
        self.allocate()

    def allocate(self) -> None:
        self.caches = [
            self.backend.allocate_cache(self.num_blocks, self.block_size, kv_heads, head_size)
            for kv_heads, head_size in self.model.shape.kv_shapes
        ]
        self.mover = Mover(self.backend, [array for cache in self.caches for array in cache])

    def run(self, chunks: list[Chunk]) -> Array:
        """Store the chunks' K/V, and return their hidden states end to end: [tokens, hidden]."""
        return self.forward([batch.on(self.backend) for batch in self.batches(chunks)])

    def batches(self, chunks: list[Chunk]) -> list[Batch]:
        """One, unless the layers keep different things: see `hybrid.py`."""
        return [flatten(chunks, self.block_size)]

    def forward(self, batches: list[Batch]) -> Array:
        return self.model.forward(batches[0], self.caches)

    def logits(self, hidden: Array, rows: list[int]) -> Tensor:
        """[rows, vocabulary]. The head is the largest matrix, so only wanted rows go through it."""
        wanted = hidden[self.backend.array(np.array(rows, np.int64))]
        return torch.as_tensor(self.model.head(wanted)).float()

    def check_health(self) -> None:
        """Raise if no step could run any more: a GPU has failed, or a rank is lost."""

    def close(self) -> None:
        """Give back the weights and the pool."""
        if hasattr(self, "model"):  # it may be closed twice
            del self.model
        self.caches.clear()
        self.mover = Mover(self.backend, [])


def flatten(chunks: list[Chunk], block_size: int) -> Batch:
    """With 4-token blocks, a decode at position 5 and a new 3-token prompt give:

    block_tables  [[7, 2], [4, _]]
    positions     [5,  0,  1,  2]
    slots         [9, 16, 17, 18]      9 is block 2, offset 1
    query_starts  [0, 1, 4]
    context_lens  [6, 3]
    """
    token_ids: list[int] = []
    query_starts = [0]
    for chunk in chunks:
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
        token_ids += chunk.draft_ids
        query_starts.append(len(token_ids))
    tables = padded([chunk.sequence.block_table for chunk in chunks])
    starts = np.array(query_starts, np.int64)
    context_lens = np.array([chunk.end for chunk in chunks], np.int64)

    owners = np.repeat(np.arange(len(chunks)), np.diff(starts))  # [tokens] each token's chunk
    positions = np.arange(len(token_ids)) + (context_lens - starts[1:])[owners]
    logical_blocks, offsets = np.divmod(positions, block_size)
    slots = tables[owners, logical_blocks] * block_size + offsets
    return Batch(np.array(token_ids, np.int64), positions, slots, starts, context_lens, tables)


def padded(tables: list[list[int]]) -> np.ndarray:
    """[tables, the longest's length]."""
    padding = [0] * max(map(len, tables))
    flat = array("Q")  # it takes in a list three times as fast as NumPy does
    for table in tables:
        flat.fromlist(table)
        flat.fromlist(padding[len(table) :])
    return np.frombuffer(flat, np.int64).reshape(len(tables), -1)
