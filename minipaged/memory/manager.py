"""Block tables: giving each sequence the blocks its tokens need, and taking them back."""

from typing import Literal, NamedTuple

from minipaged.memory.layout import Layout
from minipaged.memory.pool import BlockPool
from minipaged.memory.prefix_cache import EMPTY_PREFIX, BlockKey, CachedBlock, PrefixCache
from minipaged.sequence import Chunk, Sequence, blocks_for


class Move(NamedTuple):
    """A copy of one block's K/V. Moves are carried out in order, before the forward pass."""

    kind: Literal["copy", "swap out", "swap in"]
    source: int
    target: int


class BlockManager:
    """Blocks are shared by a prefix hit or a fork. Nothing ever writes into a shared block."""

    def __init__(self, num_blocks: int, block_size: int, enable_prefix_caching: bool) -> None:
        self.block_size, self.layout = block_size, Layout(block_size)
        self.enable_prefix_caching = enable_prefix_caching
        self.pool = BlockPool(num_blocks)
        self.cache = PrefixCache()
        self.moves: list[Move] = []
        self.copies = 0
        self.swaps = 0

    def find_prefix(self, sequence: Sequence) -> tuple[list[CachedBlock], BlockKey | None]:
        """The cached blocks that a sequence could start from, and the key that missed, if any."""
        hits: list[CachedBlock] = []
        for index in range(sequence.first_wanted_logits() // self.block_size):
            key = self._key(sequence, index, hits[-1].prefix_id if hits else EMPTY_PREFIX)
            hit = self.cache.find(key)
            if hit is None:
                return hits, key
            hits.append(hit)
        return hits, None

    def can_admit(self, sequence: Sequence, hits: list[CachedBlock]) -> bool:
        # A hit on an idle block saves computing it, but still takes it from the free blocks.
        already_held = sum(self.pool.reference_count(hit.block) > 0 for hit in hits)
        return blocks_for(len(sequence), self.block_size) - already_held <= self.pool.num_free

    def admit(self, sequence: Sequence, hits: list[CachedBlock]) -> bool:
        """Give a waiting sequence blocks for all its known tokens, or return False and give none.

        Reserving only its first chunk would let long prompts start that cannot all finish.
        """
        if not self.can_admit(sequence, hits):
            return False
        for block, prefix_id in hits:
            self.pool.share(block)
            sequence.block_table.append(block)
            sequence.prefix_ids.append(prefix_id)
        sequence.num_computed = len(hits) * self.block_size
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Make room for every known token, or return False and change nothing."""
        table, size = sequence.block_table, self.block_size
        missing = blocks_for(len(sequence.token_ids), size) - len(table)
        last, filled = divmod(sequence.num_computed, size)
        must_copy = filled > 0 and self.pool.reference_count(table[last]) > 1
        if not missing and not must_copy:  # most decodes
            return True
        if missing + must_copy > self.pool.num_free:
            return False
        if must_copy:  # copy-on-write: the next token goes into a block that others hold too
            shared, table[last] = table[last], self._allocate()
            self.moves.append(Move("copy", shared, table[last]))
            self.pool.release(shared, keep_contents=False)
            self.copies += 1
        table += [self._allocate() for _ in range(missing)]
        return True

    def prepare(self, chunks: list[Chunk]) -> None:
        """The schedule is final. Only recurrent states depend on where a chunk ends."""

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Room for draft tokens after the known ones, up to `length`. False if no block is free."""
        while len(sequence.block_table) * self.block_size < length and self.pool.num_free:
            sequence.block_table.append(self._allocate())
        return len(sequence.block_table) * self.block_size >= length

    def trim(self, sequence: Sequence) -> None:
        """Give back the blocks that only rejected draft tokens needed."""
        while (len(sequence.block_table) - 1) * self.block_size >= len(sequence):
            self.pool.release(sequence.block_table.pop(), keep_contents=False)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child's computed tokens are the parent's, so it points at the same blocks."""
        for block in parent.block_table:
            self.pool.share(block)
        child.block_table = list(parent.block_table)
        child.prefix_ids = list(parent.prefix_ids)
        child.num_computed = parent.num_computed
        child.num_cached_tokens = parent.num_cached_tokens

    def next_key(self, sequence: Sequence) -> BlockKey | None:
        """The key of the next block to enter the cache, once all that block's tokens are known."""
        index = len(sequence.prefix_ids)
        is_full = (index + 1) * self.block_size <= len(sequence.token_ids)
        if not (self.enable_prefix_caching and is_full):
            return None
        return self._key(sequence, index, sequence.prefix_ids[-1] if index else EMPTY_PREFIX)

    def cache_computed_blocks(self, sequence: Sequence) -> None:
        """Call only after the forward pass: before it, a hit would read K/V that is not there."""
        ids, num_full = sequence.prefix_ids, sequence.num_computed // self.block_size
        while len(ids) < num_full and (key := self.next_key(sequence)):
            ids.append(self.cache.add(key, sequence.block_table[len(ids)]))

    def free(self, sequence: Sequence) -> None:
        # Last block first, so that a prefix outlives its continuations in the cache.
        for block in reversed(sequence.block_table):
            self.pool.release(block, keep_contents=block in self.cache)
        sequence.block_table.clear()
        sequence.prefix_ids.clear()
        sequence.num_computed = 0

    def evict(self, sequence: Sequence) -> None:
        """Take a preempted sequence's blocks. `swap.py` saves their contents first."""
        self.free(sequence)

    def host_table(self, sequence: Sequence) -> list[int]:
        """The blocks in host memory that a preempted sequence was saved to."""
        return []

    def take_moves(self) -> list[Move]:
        moves, self.moves = self.moves, []
        return moves

    def reset_prefix_cache(self) -> None:
        self.cache.clear()
        self.pool.empty_idle_blocks()

    def limit_prefix_cache(self, num_tokens: int) -> None:
        """Beyond this, cached blocks are evicted rather than new memory being touched."""
        self.pool.enough_idle = num_tokens // self.block_size

    def _allocate(self) -> int:
        block = self.pool.allocate()
        self.cache.forget(block)  # if it was idle, this is its eviction
        return block

    def _key(self, sequence: Sequence, index: int, parent: int) -> BlockKey:
        start = index * self.block_size
        token_ids = tuple(sequence.token_ids[start : start + self.block_size])
        return BlockKey(parent, token_ids, sequence.cache_salt)
