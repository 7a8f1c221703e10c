"""How many blocks a sequence needs, and which, when its layers keep different things.

Attention layers are sorted into *groups* that each fill a block, and a sequence has a block table
for each group. A state is paged too, over `state_blocks` blocks. So one pool pays for all.
"""

from bisect import bisect_right
from dataclasses import dataclass

from minipaged.sequence import Chunk, Sequence, blocks_for

NO_BLOCK = 2**40  # in a window's table, where a block has been given back. No pool is so large


@dataclass(frozen=True)
class Layout:
    block_size: int
    windows: tuple[int | None, ...] = (None,)  # of each group; full attention first
    state_blocks: int = 0
    token_budget: int = 1  # a window's table reaches this far past the computed tokens
    is_hybrid: bool = False  # if not, one table serves every layer, and keeps every token

    def first_needed(self, window: int | None, num_computed: int) -> int:
        """The first logical block that a table keeps.

        It counts from the last whole block, where a later request could resume.
        """
        boundary = num_computed - num_computed % self.block_size
        return 0 if window is None else max(0, boundary - window + 1) // self.block_size

    def longest_table(self, window: int | None, length: int) -> int:
        """The most blocks in one table, on a sequence's way to so many tokens."""
        size = self.block_size
        if window is None:
            return blocks_for(length, size)
        ahead = blocks_for(size - 1 + self.token_budget, size)  # of the last whole block
        return min(blocks_for(length, size), blocks_for(window - 1, size) + ahead)

    def blocks_needed(self, length: int) -> int:
        """The most that a sequence holds at once. It reads one state, and writes another."""
        tables = sum(self.longest_table(window, length) for window in self.windows)
        return tables + 2 * self.state_blocks

    def longest_sequence(self, num_blocks: int, limit: int) -> int:
        """The most tokens, up to `limit`, that a sequence can reach in so many blocks."""
        return bisect_right(range(1, limit + 1), num_blocks, key=self.blocks_needed)

    def computed_blocks(self, sequence: Sequence) -> list[int]:
        """What it needs to go on, in an order that depends only on `num_computed`."""
        if not (count := sequence.num_computed):
            return []
        blocks = []
        for window, table in zip(self.windows, tables_of(sequence), strict=True):
            blocks += table[self.first_needed(window, count) : blocks_for(count, self.block_size)]
        return blocks + sequence.states.get(count, [])

    def placeholder(self, start: int, end: int) -> Chunk:
        """For a pass whose result does not matter: all that it reads and writes is in block 0."""
        first, *others = ([0] * blocks_for(end, self.block_size) for _ in self.windows)
        states = dict.fromkeys((start, end), [0] * self.state_blocks)
        sequence = Sequence([0] * end, block_table=first, other_tables=others, states=states)
        return Chunk(sequence, start, end)


def tables_of(sequence: Sequence) -> list[list[int]]:
    return [sequence.block_table, *sequence.other_tables]


def held_blocks(sequence: Sequence) -> list[int]:
    every = *tables_of(sequence), *sequence.states.values()
    return [block for blocks in every for block in blocks if block != NO_BLOCK]
