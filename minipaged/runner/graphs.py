"""Graphs: a decode step's hundreds of kernel launches, recorded once and replayed without Python.

A graph is tied to the addresses and shapes it was recorded with. So there is one for each of a few
batch sizes, all reading the same static buffers, and a step is padded up to the next size.
"""

from functools import partial

import numpy as np
import torch

from minipaged.memory.hybrid import make_block_manager
from minipaged.models.base import Model
from minipaged.runner.runner import Runner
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
        widths = self.table_widths(max_length)
        self.static = [spare_rows(largest, width).on(self.backend) for width in widths]
        try:
            for size in reversed(sizes):  # largest first, so that the others reuse its memory
                batches = [first_rows(batch, size) for batch in self.static]
                self.replays[size] = graphs.record(partial(self.forward, batches))
            self._check_a_replay(min(4, largest))
        except BaseException:
            self.replays.clear()
            raise

    def table_widths(self, max_length: int) -> list[int]:
        """The most that each of a step's batches can have."""
        return [min(blocks_for(max_length, self.block_size), self.num_blocks)]

    def run(self, chunks: list[Chunk]) -> Array:
        rows = sum(map(len, chunks))
        size = min((size for size in self.replays if size >= rows), default=None)
        with on_device(self.backend.device):
            if size is None or max(map(len, chunks)) > self.longest_chunk:
                return super().run(chunks)
            for static, batch in zip(self.static, self.batches(chunks), strict=True):
                self._fill_buffers(static, batch, size)
            return self.replays[size]()[:rows]

    def _fill_buffers(self, static: Batch, batch: Batch, size: int) -> None:
        has_longer_chunks = len(batch.positions) > len(batch.context_lens)
        if has_longer_chunks and self.decodes_only:
            batch = as_decodes(batch)
        padded = spare_rows(size, batch.block_tables.shape[1])
        for target, rows in zip(padded, batch, strict=True):
            target[: len(rows)] = rows
        # Where a sequence has several rows, the spare sequences after it have none.
        np.maximum.accumulate(padded.query_starts, out=padded.query_starts)
        # Table columns past this batch's width keep old numbers, which no context length reaches.
        for buffer, new in zip(static, padded.on(self.backend), strict=True):
            corner = tuple(slice(length) for length in new.shape)
            buffer[corner] = new

    def _check_a_replay(self, count: int) -> None:
        """On the first two tokens of each of so many sequences."""
        blocks = make_block_manager(self.num_blocks, self.layout, enable_prefix_caching=False)
        # Not token 0, which is often padding: its zeros would match whatever the replay did.
        sequences = [Sequence([1 + index] * 2) for index in range(count)]
        sequences = [sequence for sequence in sequences if blocks.admit(sequence, [])]
        for start in range(2):
            chunks = [Chunk(each, start, start + 1) for each in sequences if blocks.grow(each)]
            if not chunks:  # a draft model's pool may be that small
                return
            blocks.prepare(chunks)
            eager = torch.as_tensor(super().run(chunks))
            require_close("A graph's replay", torch.as_tensor(self.run(chunks)), eager)
            for chunk in chunks:
                chunk.sequence.num_computed = chunk.end
                blocks.cache_computed_blocks(chunk.sequence)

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
    rows, counts = np.arange(len(batch.positions) + 1, dtype=np.int64), np.diff(batch.query_starts)
    return batch._replace(
        query_starts=rows,
        context_lens=(batch.context_lens - batch.query_starts[1:]).repeat(counts) + rows[1:],
        block_tables=batch.block_tables.repeat(counts, axis=0),
    )


def first_rows(batch: Batch, count: int) -> Batch:
    views = Batch(*(column[:count] for column in batch))
    return views._replace(query_starts=batch.query_starts[: count + 1])
