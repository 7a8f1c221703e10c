"""A schedule becomes one flat batch, and goes through the model."""

import numpy as np
import torch
from torch import Tensor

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
        self.block_size = block_size
        self.bytes_per_block = block_size * model.shape.kv_bytes_per_token(self.backend.dtype)
        shape = model.shape
        self.caches = [
            self.backend.allocate_cache(num_blocks, block_size, shape.kv_heads, shape.head_size)
            for _ in range(shape.layers)
        ]
        self.mover = Mover(self.backend, self.caches)

    def run(self, chunks: list[Chunk]) -> Array:
        """Store the chunks' K/V, and return their hidden states end to end: [tokens, hidden]."""
        batch = flatten(chunks, self.block_size)
        return self.model.forward(batch.on(self.backend), self.caches)

    def logits(self, hidden: Array, rows: list[int]) -> Tensor:
        """[rows, vocabulary]. The head is the largest matrix, so only wanted rows go through it."""
        wanted = hidden[self.backend.array(np.array(rows, np.int64))]
        return torch.as_tensor(self.model.head(wanted)).float()

    def check_health(self) -> None:
        """Raise if no step could run any more: a GPU has failed, or a rank is lost."""

    def close(self) -> None:
        """Give back the weights and the pool."""
        vars(self).pop("model", None)  # unlike `del`, it may be done twice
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
    tables = np.zeros((len(chunks), max(len(c.sequence.block_table) for c in chunks)), np.int64)
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    query_starts = [0]
    for row, chunk in enumerate(chunks):
        table = chunk.sequence.block_table
        tables[row, : len(table)] = table
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
        for position in range(chunk.start, chunk.end):
            logical_block, offset = divmod(position, block_size)
            positions.append(position)
            slots.append(table[logical_block] * block_size + offset)
        query_starts.append(len(token_ids))
    context_lens = [chunk.end for chunk in chunks]
    columns = (token_ids, positions, slots, query_starts, context_lens, tables)
    return Batch(*(np.asarray(column, np.int64) for column in columns))
