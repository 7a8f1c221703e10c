"""Stand-ins for what a part is given. They print clearly, and offer only the stated interface."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from minipaged.learn.grading.check import Draw
from minipaged.learn.grading.judge import Wrong
from minipaged.sequence import blocks_for


@dataclass(eq=False)
class Sequence:
    name: str
    token_ids: list[int]
    num_computed: int = 0
    block_table: list[int] = field(default_factory=list)
    shows_tokens: bool = field(default=False, compare=False)

    def __repr__(self) -> str:
        known = f"tokens {self.token_ids}" if self.shows_tokens else f"{len(self.token_ids)} known"
        return f"{self.name}({known}, {self.num_computed} computed, table {self.block_table})"


class Strict:
    """A part that reached into its own class's attributes would break beside anyone else's."""

    interface = ""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("kind", "_fields"):  # what copy and compare ask for
            raise AttributeError(name)
        raise Wrong(f"It uses `.{name}`, but may rely only on {self.interface}.")


@dataclass(repr=False)
class Pool(Strict):
    unallocated: list[int]
    holders: dict[int, int]  # of the other blocks
    interface = (
        "a pool's `num_free`, `allocate` and `free` (and from lesson 6, `share` and `count`)"
    )

    @classmethod
    def around(cls, num_blocks: int, held: list[int]) -> "Pool":
        unallocated = [block for block in range(num_blocks) if block not in held]
        return cls(unallocated, {block: held.count(block) for block in sorted(held)})

    @property
    def num_free(self) -> int:
        return len(self.unallocated)

    def count(self, block: int) -> int:
        return self.holders.get(block, 0)

    def allocate(self) -> int:
        if not self.unallocated:
            raise MemoryError("No block is free.")
        self.holders[self.unallocated[-1]] = 1
        return self.unallocated.pop()

    def share(self, block: int) -> None:
        self._require_held(block, "shared")
        self.holders[block] += 1

    def free(self, block: int) -> None:
        self._require_held(block, "freed")
        self.holders[block] -= 1
        if not self.holders[block]:
            del self.holders[block]
            self.unallocated = sorted([*self.unallocated, block])

    def _require_held(self, block: int, verb: str) -> None:
        if block not in self.holders:
            raise Wrong(f"It {verb} a block that nobody holds.")

    def __repr__(self) -> str:
        shared = {block: count for block, count in self.holders.items() if count > 1}
        text = f"a pool with the free blocks {self.unallocated}"
        return f"{text}, and the counts {shared}" if shared else text


@dataclass(repr=False)
class Memory:
    pool: Pool
    block_size: int

    def grow(self, sequence: Sequence) -> bool:
        missing = blocks_for(len(sequence.token_ids), self.block_size) - len(sequence.block_table)
        if missing > self.pool.num_free:
            return False
        sequence.block_table += [self.pool.allocate() for _ in range(missing)]
        return True

    def free(self, sequence: Sequence) -> None:
        while sequence.block_table:
            self.pool.free(sequence.block_table.pop())
        sequence.num_computed = 0

    def __repr__(self) -> str:
        return f"blocks of {self.block_size}, in {self.pool}"


@dataclass(repr=False)
class SchedulersMemory(Strict):
    """In lesson 7 and the finished engine, a scheduler is given other objects than a `Memory`."""

    state: Memory
    interface = "`memory.grow` and `memory.free`"

    def grow(self, sequence: Sequence) -> bool:
        return self.state.grow(sequence)

    def free(self, sequence: Sequence) -> None:
        self.state.free(sequence)

    def __repr__(self) -> str:
        return repr(self.state)


@dataclass(repr=False)
class Cache:
    keys: Tensor  # [layers, blocks, block_size, kv_heads, head_size]
    values: Tensor
    num_blocks: int
    block_size: int

    @classmethod
    def holding(
        cls, draw: Draw, num_blocks: int, block_size: int, table: list[int], count: int
    ) -> "Cache":
        """NaN but for the first `count` slots of this table, so copying spare slots is optional."""
        keys, values = torch.full((2, 2, num_blocks, block_size, 1, 2), torch.nan)
        cache, slots = (
            cls(keys.clone(), values.clone(), num_blocks, block_size),
            slots_in(table, block_size),
        )
        for layer in range(2):
            cache.write(layer, slots[:count], draw.tensor(count, 1, 2), draw.tensor(count, 1, 2))
        return cache

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        where = layer, slots // self.block_size, slots % self.block_size
        self.keys[where], self.values[where] = k, v

    def gather(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        where = layer, slots // self.block_size, slots % self.block_size
        return self.keys[where], self.values[where]

    def __repr__(self) -> str:
        return f"a cache of shape {list(self.keys.shape)}"


def slots_in(table: list[int], block_size: int) -> Tensor:
    return torch.tensor(
        [b * block_size + i for b in table for i in range(block_size)], dtype=torch.int64
    )


def draw_block_size(draw: Draw) -> int:
    return draw.choice([2, 3, 4, 1, 5, 16][: 1 + draw.size])


def draw_table(draw: Draw, length: int, spare: int) -> tuple[list[int], Pool]:
    """A scattered table, and the pool around it."""
    table = draw.sample(range(length + spare), length)
    return table, Pool.around(length + spare, table)
