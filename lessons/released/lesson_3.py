"""What `learn.lesson(3)` gives to notebooks of the first release. Do not change it."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from minipaged import learn
from minipaged.learn import Decoder, Job, Layer, Run

attention = learn.lesson(1).attention


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.free_blocks = list(reversed(range(num_blocks)))

    @property
    def num_free(self) -> int:
        return len(self.free_blocks)

    def allocate(self) -> int:
        return self.free_blocks.pop()

    def free(self, block: int) -> None:
        self.free_blocks.append(block)


@dataclass(eq=False)  # two users may send the same text, and still be two
class Sequence:
    token_ids: list[int]  # known
    num_computed: int = 0  # how many of them are stored
    block_table: list[int] = field(default_factory=list)


class Memory:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size

    def grow(self, sequence: Sequence) -> bool:
        """Get blocks for all its known tokens, or return False and change nothing."""
        needed = (len(sequence.token_ids) + self.block_size - 1) // self.block_size
        missing = needed - len(sequence.block_table)
        if missing > self.pool.num_free:
            return False
        sequence.block_table += [self.pool.allocate() for _ in range(missing)]
        return True

    def free(self, sequence: Sequence) -> None:
        while sequence.block_table:
            self.pool.free(sequence.block_table.pop())
        sequence.num_computed = 0


def slots_of(block_table: list[int], positions: Tensor, block_size: int) -> Tensor:
    physical_blocks = torch.tensor(block_table)[positions // block_size]
    return physical_blocks * block_size + positions % block_size


class PagedCache:
    def __init__(self, model: Decoder, num_blocks: int, block_size: int) -> None:
        shape = model.shape
        size = (shape.layers, num_blocks, block_size, shape.kv_heads, shape.head_size)
        self.keys, self.values = torch.full(size, torch.nan), torch.full(size, torch.nan)
        self.block_size = block_size

    def write(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        # With blocks and their slots flattened into one axis, a slot is an index.
        self.keys[layer.number].flatten(0, 1)[slots] = k
        self.values[layer.number].flatten(0, 1)[slots] = v

    def gather(self, layer: Layer, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.keys[layer.number], self.values[layer.number]
        return keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots]


def attend(
    cache: PagedCache, sequence: Sequence, layer: Layer, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    positions = torch.arange(len(sequence.token_ids))
    slots = slots_of(sequence.block_table, positions, cache.block_size)
    new = slice(sequence.num_computed, None)
    cache.write(layer, slots[new], k, v)
    return attention(q, *cache.gather(layer, slots), positions[new], layer)


def log(run: Run, fed: dict[int, int], sequences: list[Sequence], block_size: int) -> None:
    """For the pictures."""
    tables = {r: (s.num_computed, list(s.block_table)) for r, s in enumerate(sequences)}
    stored = sum(sequence.num_computed for sequence in sequences)
    allocated = block_size * sum(len(sequence.block_table) for sequence in sequences)
    run.log(fed, stored, allocated, tables=tables, block_size=block_size)


def generate(model: Decoder, jobs: list[Job], num_blocks: int = 64, block_size: int = 4) -> Run:
    memory, cache = Memory(num_blocks, block_size), PagedCache(model, num_blocks, block_size)
    sequences = [Sequence(list(job.prompt)) for job in jobs]
    run = Run(model, jobs)
    while active := run.active():
        for request in active:
            sequence = sequences[request]
            if not memory.grow(sequence):
                raise MemoryError("The pool is full. Lesson 5 deals with that.")
            new_ids = sequence.token_ids[sequence.num_computed :]
            positions = torch.arange(sequence.num_computed, len(sequence.token_ids))
            logits = model.forward(new_ids, positions, partial(attend, cache, sequence), rows=[-1])
            sequence.num_computed += len(new_ids)
            sequence.token_ids.append(int(logits.argmax()))
            run.outputs[request].append(sequence.token_ids[-1])
            log(run, {request: len(new_ids)}, sequences, block_size)
            if run.is_done(request):
                memory.free(sequence)
    return run
