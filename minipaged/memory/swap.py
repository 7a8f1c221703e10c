"""Preemption by swap: a sequence's K/V waits in host memory instead of being computed again."""

from typing import NamedTuple

from minipaged.memory.manager import BlockManager, Move
from minipaged.memory.pool import BlockPool
from minipaged.memory.prefix_cache import CachedBlock
from minipaged.sequence import Sequence, blocks_for


class Swapped(NamedTuple):
    host_table: list[int]  # logical block -> block of the host pool
    num_computed: int


class SwappingBlockManager(BlockManager):
    """To the scheduler, a swapped sequence is a waiting one that returns with its K/V computed."""

    def __init__(
        self, num_blocks: int, block_size: int, enable_prefix_caching: bool, num_host_blocks: int
    ) -> None:
        super().__init__(num_blocks, block_size, enable_prefix_caching)
        self.host = BlockPool(num_host_blocks)
        self.swapped: dict[Sequence, Swapped] = {}

    def evict(self, sequence: Sequence) -> None:
        computed = sequence.block_table[: blocks_for(sequence.num_computed, self.block_size)]
        if 0 < len(computed) <= self.host.num_free:  # else it will be recomputed
            host_table = [self.host.allocate() for _ in computed]
            self.moves += [Move("swap out", *p) for p in zip(computed, host_table, strict=True)]
            self.swapped[sequence] = Swapped(host_table, sequence.num_computed)
            self.swaps += 1
        super().free(sequence)

    def admit(self, sequence: Sequence, hits: list[CachedBlock]) -> bool:
        if not super().admit(sequence, hits):
            return False
        if swapped := self.swapped.get(sequence):
            # What the prefix cache still has need not come back, and is shared again.
            pairs = list(zip(swapped.host_table, sequence.block_table, strict=False))
            self.moves += [Move("swap in", *pair) for pair in pairs[len(hits) :]]
            sequence.num_computed = max(sequence.num_computed, swapped.num_computed)
            self._release_host_blocks(sequence)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        super().fork(parent, child)
        if swapped := self.swapped.get(parent):
            self.swapped[child] = swapped
            for block in swapped.host_table:
                self.host.share(block)

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        self._release_host_blocks(sequence)

    def host_table(self, sequence: Sequence) -> list[int]:
        return self.swapped[sequence].host_table if sequence in self.swapped else []

    def _release_host_blocks(self, sequence: Sequence) -> None:
        if swapped := self.swapped.pop(sequence, None):
            for block in swapped.host_table:
                self.host.release(block, keep_contents=False)
