"""Graphs: a decode step's hundreds of kernel launches, recorded once and replayed without Python.

A graph is tied to the addresses and shapes it was recorded with. So there is one for each of a few
batch sizes, all reading the same static buffers, and a step is padded up to the next size.
"""

from functools import partial

import numpy as np
import torch

from minipaged.models.base import Model
from minipaged.runner.runner import Runner, flatten
from minipaged.sequence import Chunk, Sequence, blocks_for
from minipaged_kernels import Array, Batch, Graphs
from minipaged_kernels.interface import Forward
from minipaged_kernels.tolerance import require_close


class GraphRunner(Runner):
    """Replays a graph for a step of decodes and their drafts. Any other step runs eagerly."""

    def __init__(self, model: Model, num_blocks: int, block_size: int) -> None:
        super().__init__(model, num_blocks, block_size)
        self.replays: dict[int, Forward] = {}
        self.longest_chunk = 1  # that is replayed
        self.decodes_only = False

    def record_graphs(
        self, graphs: Graphs, most_rows: int, max_length: int, longest_chunk: int = 1
    ) -> None:
        """Raises, and keeps no graph, if recording fails or a replay differs from an eager step."""
        self.longest_chunk, self.decodes_only = longest_chunk, graphs.decodes_only
        largest = min(most_rows, graphs.sizes[-1])
        sizes = [size for size in graphs.sizes if size < largest] + [largest]
        width = min(blocks_for(max_length, self.block_size), self.num_blocks)
        self.static = spare_rows(largest, width).on(self.backend)
        try:
            for size in reversed(sizes):  # largest first, so that the others reuse its memory
                batch = first_rows(self.static, size)
                self.replays[size] = graphs.record(partial(self.model.forward, batch, self.caches))
            self._check_a_replay(min(4, largest, self.num_blocks), length=min(2, self.block_size))
        except BaseException:
            self.replays.clear()
            raise

    def run(self, chunks: list[Chunk]) -> Array:
        rows = sum(map(len, chunks))
        size = min((size for size in self.replays if size >= rows), default=None)
        with on_device(self.backend.device):
            if size is None or max(map(len, chunks)) > self.longest_chunk:
                return super().run(chunks)
            self._fill_buffers(flatten(chunks, self.block_size), size)
            return self.replays[size]()[:rows]

    def _fill_buffers(self, batch: Batch, size: int) -> None:
        has_longer_chunks = len(batch.positions) > len(batch.context_lens)
        if has_longer_chunks and self.decodes_only:
            batch = as_decodes(batch)
        padded = spare_rows(size, batch.block_tables.shape[1])
        for target, rows in zip(padded, batch, strict=True):
            target[: len(rows)] = rows
        # Where a sequence has several rows, the spare sequences after it have none.
        np.maximum.accumulate(padded.query_starts, out=padded.query_starts)
        # Table columns past this batch's width keep old numbers, which no context length reaches.
        for buffer, new in zip(self.static, padded.on(self.backend), strict=True):
            corner = tuple(slice(length) for length in new.shape)
            buffer[corner] = new

    def _check_a_replay(self, count: int, length: int) -> None:
        sequences = [Sequence([block] * length, block_table=[block]) for block in range(count)]
        super().run([Chunk(sequence, 0, length) for sequence in sequences])
        decodes = [Chunk(sequence, length - 1, length) for sequence in sequences]
        eager = torch.as_tensor(super().run(decodes))
        require_close("A graph's replay", torch.as_tensor(self.run(decodes)), eager)

    def check_health(self) -> None:
        if self.backend.device.type == "cuda":
            torch.cuda.synchronize(self.backend.device)  # raises if a kernel has broken the context

    def close(self) -> None:
        self.replays.clear()
        super().close()
        torch.cuda.empty_cache()


def on_device(device: torch.device) -> torch.cuda.device:
    """Triton and graphs launch on the current GPU, wherever their tensors are."""
    return torch.cuda.device(-1 if device.index is None else device.index)


def spare_rows(count: int, table_width: int) -> Batch:
    """Decodes that touch no K/V: slot -1 is not written, and a context of 0 is not read."""
    return Batch(
        token_ids=np.zeros(count, np.int64),
        positions=np.zeros(count, np.int64),
        slots=np.full(count, -1, np.int64),
        query_starts=np.arange(count + 1, dtype=np.int64),
        context_lens=np.zeros(count, np.int64),
        block_tables=np.zeros((count, table_width), np.int64),
    )


def as_decodes(batch: Batch) -> Batch:
    """Each row becomes a sequence that ends with it. All K/V is stored before any is read."""
    return batch._replace(
        query_starts=np.arange(len(batch.positions) + 1, dtype=np.int64),
        context_lens=batch.positions + 1,
        block_tables=batch.block_tables.repeat(np.diff(batch.query_starts), axis=0),
    )


def first_rows(batch: Batch, count: int) -> Batch:
    views = Batch(*(column[:count] for column in batch))
    return views._replace(query_starts=batch.query_starts[: count + 1])
