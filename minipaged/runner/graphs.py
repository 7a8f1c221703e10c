"""Graphs: a decode step's hundreds of kernel launches, recorded once and replayed without Python.

A graph is tied to the addresses and shapes it was recorded with. So there is one for each of a few
batch sizes, all reading the same static buffers, and a step is padded up to the next size.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from minipaged.models.base import Model
from minipaged.runner.runner import Runner, flatten
from minipaged.sequence import Chunk, Sequence, blocks_for
from minipaged_kernels import Array, Batch
from minipaged_kernels.gpu.self_check import require_close

Forward = Callable[[], Array]
Recorder = Callable[[Forward], Forward]  # from a function to the replay of its launches

GPU_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
CPU_SIZES = (1, 2, 3, 4)  # here a spare row is not free, and in larger steps Python hardly counts
CPU_SIZES_WITH_DRAFTS = (*CPU_SIZES, 5, 6, 7, 8)


class GraphRunner(Runner):
    """Replays a graph for a step of decodes and their drafts. Any other step runs eagerly."""

    def __init__(self, model: Model, num_blocks: int, block_size: int) -> None:
        super().__init__(model, num_blocks, block_size)
        self.replays: dict[int, Forward] = {}
        self.longest_chunk = 1  # that is replayed

    def record_graphs(
        self,
        record: Recorder,
        sizes: tuple[int, ...],
        most_rows: int,
        max_length: int,
        longest_chunk: int = 1,
    ) -> None:
        """Raises, and keeps no graph, if recording fails or a replay differs from an eager step."""
        self.longest_chunk, largest = longest_chunk, min(most_rows, sizes[-1])
        sizes = (*(size for size in sizes if size < largest), largest)
        width = min(blocks_for(max_length, self.block_size), self.num_blocks)
        self.static = spare_rows(largest, width).on(self.backend)
        try:
            for size in reversed(sizes):  # largest first, so that the others reuse its memory
                batch = first_rows(self.static, size)
                self.replays[size] = record(partial(self.model.forward, batch, self.caches))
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
        # Our CPU attention takes any chunks, but Triton's was recorded for decodes.
        if len(batch.positions) > len(batch.context_lens) and self.backend.name != "cpu":
            batch = as_decodes(batch)
        padded = spare_rows(size, batch.block_tables.shape[1])
        for target, rows in zip(padded, batch, strict=True):
            target[: len(rows)] = rows
        # Where a sequence has several rows, the spare sequences after it have none.
        np.maximum.accumulate(padded.query_starts, out=padded.query_starts)
        # Table columns past this batch's width keep old numbers, which no context length reaches.
        for buffer, new in zip(self.static, padded.on(self.backend), strict=True):
            buffer[tuple(map(slice, new.shape))] = new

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


def on_device(device: torch.device) -> torch.cuda.device:
    """Triton and graphs launch on the current GPU, wherever their tensors are."""
    return torch.cuda.device(-1 if device.index is None else device.index)


def cuda_graph_recorder() -> Recorder:
    memory_pool = torch.cuda.graph_pool_handle()  # shared, as graphs never run at the same time
    stream = torch.cuda.Stream()

    def record(forward: Forward) -> Forward:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            forward()  # compiling kernels and setting up cuBLAS cannot be recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory_pool, stream=stream):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return record
