"""The prefix cache of a hybrid model. A prefix outlives its blocks, while a longer one has any."""

import itertools
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from minipaged.memory.layout import NO_BLOCK, Layout
from minipaged.memory.prefix_cache import EMPTY_PREFIX, BlockKey
from minipaged.sequence import blocks_for


@dataclass(eq=False)
class Prefix:
    """Some whole blocks of tokens, and what is left of their memory."""

    parent: "Prefix | None"  # only to keep it in the tree
    prefix_id: int
    blocks: dict[int, int] = field(default_factory=dict)  # group -> the K/V of its last block
    snapshot: list[int] = field(default_factory=list)  # the state after exactly these tokens
    is_wanted: bool = False  # a request has started here, or is expected to


class PrefixTree:
    """A prefix is dropped once no block, no sequence and no longer prefix refers to it."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.block_size = layout, layout.block_size
        self._by_key: WeakValueDictionary[BlockKey, Prefix] = WeakValueDictionary()
        self._prefix_of: dict[int, Prefix] = {}
        self._serial_numbers = itertools.count(EMPTY_PREFIX + 1)

    def __contains__(self, block: int) -> bool:
        return block in self._prefix_of

    def find(self, key: BlockKey) -> Prefix | None:
        return self._by_key.get(key)

    def deepest_start(self, prefixes: list[Prefix]) -> int:
        """The most blocks after which every group has its window, and the state is known."""
        deepest = earliest = 0
        for depth, prefix in enumerate(prefixes, start=1):
            for group, window in enumerate(self.layout.windows):
                if group not in prefix.blocks:
                    if window is None:
                        return deepest
                    # A start is possible again once the window has moved past this block.
                    earliest = max(earliest, depth + blocks_for(window - 1, self.block_size))
            if depth >= earliest and (prefix.snapshot or not self.layout.state_blocks):
                deepest = depth
        return deepest

    def tables(self, prefixes: list[Prefix], start: int) -> list[list[int]]:
        """A sequence's tables at `start` tokens, as far as the cache has their blocks."""
        tables = []
        for group, window in enumerate(self.layout.windows):
            table = [NO_BLOCK] * blocks_for(start, self.block_size)
            cached = min(len(prefixes), start // self.block_size)
            for logical in range(self.layout.first_needed(window, start), cached):
                table[logical] = prefixes[logical].blocks.get(group, NO_BLOCK)
            tables.append(table)
        return tables

    def blocks_to_start(self, prefixes: list[Prefix]) -> list[int]:
        """What the cache has for a start after all of these."""
        tables = self.tables(prefixes, len(prefixes) * self.block_size)
        blocks = [block for table in tables for block in table if block != NO_BLOCK]
        return blocks + (prefixes[-1].snapshot if prefixes else [])

    def snapshot_with(self, block: int) -> Prefix | None:
        """The prefix whose snapshot is partly in this block."""
        prefix = self._prefix_of.get(block)
        return prefix if prefix and block in prefix.snapshot else None

    def add(self, key: BlockKey, parent: Prefix | None) -> Prefix:
        return self._by_key.setdefault(key, Prefix(parent, next(self._serial_numbers)))

    def add_block(self, prefix: Prefix, group: int, block: int) -> None:
        """Unless an equal one is there."""
        if group not in prefix.blocks and block not in self:
            prefix.blocks[group], self._prefix_of[block] = block, prefix

    def add_snapshot(self, prefix: Prefix, state: list[int]) -> None:
        prefix.snapshot = state
        self._prefix_of |= dict.fromkeys(state, prefix)

    def forget(self, block: int) -> list[int]:
        """Returns the blocks that have left the cache: a snapshot is of no use in part."""
        if (prefix := self._prefix_of.get(block)) is None:
            return []
        gone = [block]
        if block in prefix.snapshot:
            gone, prefix.snapshot = prefix.snapshot, []
        else:
            prefix.blocks = {group: b for group, b in prefix.blocks.items() if b != block}
        for each in gone:
            del self._prefix_of[each]
        return gone

    def clear(self) -> None:
        for block in list(self._prefix_of):  # running sequences still refer to their prefixes
            self.forget(block)
        self._by_key.clear()
