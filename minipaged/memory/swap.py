"""Preemption by swap: a sequence's K/V waits in host memory instead of being computed again."""

from typing import Any, NamedTuple, cast

from minipaged.memory.manager import BlockManager, Move
from minipaged.memory.pool import BlockPool
from minipaged.memory.prefix_cache import CachedBlock
from minipaged.sequence import Sequence


class Swapped(NamedTuple):
    host_table: list[int]  # a block of the host pool for each of its computed blocks
    num_computed: int


class SwappingBlockManager:
    """To the scheduler, a swapped sequence is a waiting one that returns with its K/V computed.

    It wraps a block manager of either kind, which answers for all that is not written here.
    """

    def __init__(self, blocks: BlockManager, num_host_blocks: int) -> None:
        self.blocks = blocks
        self.host = BlockPool(num_host_blocks)
        self.swapped: dict[Sequence, Swapped] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.blocks, name)

    def evict(self, sequence: Sequence) -> None:
        computed = self.layout.computed_blocks(sequence)
        if 0 < len(computed) <= self.host.num_free:  # else it will be recomputed
            host_table = [self.host.allocate() for _ in computed]
            self.moves.extend(Move("swap out", *p) for p in zip(computed, host_table, strict=True))
            self.swapped[sequence] = Swapped(host_table, sequence.num_computed)
            self.blocks.swaps += 1
        self.blocks.free(sequence)

    def admit(self, sequence: Sequence, hits: list[CachedBlock]) -> bool:
        host_table, saved = self.swapped.get(sequence, ([], 0))
        sequence.num_computed = saved  # a window needs other blocks, the further it has come
        if not self.blocks.admit(sequence, hits):
            sequence.num_computed = 0
            return False
        if host_table and saved >= sequence.num_computed:
            sequence.num_computed = saved
            pairs = zip(host_table, self.layout.computed_blocks(sequence), strict=True)
            # What the prefix cache still has need not come back, and is shared again.
            self.moves.extend(Move("swap in", *p) for p in pairs if p[1] not in self.cache)
        self._release_host_blocks(sequence)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self.blocks.fork(parent, child)
        if swapped := self.swapped.get(parent):
            self.swapped[child] = swapped
            for block in swapped.host_table:
                self.host.share(block)

    def free(self, sequence: Sequence) -> None:
        self.blocks.free(sequence)
        self._release_host_blocks(sequence)

    def host_table(self, sequence: Sequence) -> list[int]:
        return self.swapped[sequence].host_table if sequence in self.swapped else []

    def _release_host_blocks(self, sequence: Sequence) -> None:
        if swapped := self.swapped.pop(sequence, None):
            for block in swapped.host_table:
                self.host.release(block, keep_contents=False)


def with_swap(blocks: BlockManager, num_host_blocks: int) -> BlockManager:
    return cast(BlockManager, SwappingBlockManager(blocks, num_host_blocks))
