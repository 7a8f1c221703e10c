"""The block manager for a model whose layers keep different things: all K/V, a window, a state.

A window's table gives back the blocks that it has outgrown. `Sequence.states` holds states by
position. A step reads the one at its chunk's start, and writes every one within the chunk, so it
never overwrites what it reads. A snapshot and a draft's rollback are just more places to write.

A request can start from a prefix only if all three kinds of memory are there. Old window blocks and
states are too many to keep, so they stay in the cache only at a sequence's *marks*: where it
started, where its prompt parts from an earlier one, and near its prompt's end. What it holds at
its last whole block stays too.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest

from minipaged.memory.layout import NO_BLOCK, Layout, held_blocks, tables_of
from minipaged.memory.manager import BlockManager, Move
from minipaged.memory.prefix_cache import EMPTY_PREFIX, BlockKey, CachedBlock
from minipaged.memory.prefix_tree import Prefix, PrefixTree
from minipaged.sequence import Chunk, Sequence, blocks_for

PROMPT_TAIL = 8  # tokens that a chat template may rewrite in the next turn, such as "<think>"
IDLE_SNAPSHOTS = 4  # that a limited prefix cache has room for


@dataclass
class Progress:
    """A running sequence's way through the prefix tree."""

    prefixes: list[Prefix]  # of its whole, computed blocks
    marks: set[int]  # positions
    committed: int  # its `num_computed` at the last commit. It can go back no further
    parting: Prefix | None = None  # a cached prefix that it is computing again, for the others too
    latest: Prefix | None = None  # has the snapshot that its next one replaces


class HybridBlockManager(BlockManager):
    cache: PrefixTree  # type: ignore[assignment]

    def __init__(self, num_blocks: int, layout: Layout, enable_prefix_caching: bool) -> None:
        super().__init__(num_blocks, layout.block_size, enable_prefix_caching)
        self.layout, self.cache = layout, PrefixTree(layout)
        self.progress: dict[Sequence, Progress] = {}

    # Starting

    def find_prefix(self, sequence: Sequence) -> tuple[list[CachedBlock], BlockKey | None]:
        prefixes, missed = self._find_prefixes(sequence)
        depth = self.cache.deepest_start(prefixes)
        unusable = set(prefixes[depth:])
        for other, progress in self.progress.items() if unusable else ():
            if progress.parting in unusable:
                missed = self.next_key(other)  # so the scheduler waits for it
        blocks = self.cache.blocks_to_start(prefixes[:depth])
        return [CachedBlock(block, prefixes[depth - 1].prefix_id) for block in blocks], missed

    def can_admit(self, sequence: Sequence, hits: list[CachedBlock]) -> bool:
        return self._fits(sequence, [hit.block for hit in hits])

    def admit(self, sequence: Sequence, hits: list[CachedBlock]) -> bool:
        """Swap sets `num_computed` first, and afterwards fills the blocks that are not cached."""
        size, (prefixes, _) = self.block_size, self._find_prefixes(sequence)
        depth = self.cache.deepest_start(prefixes)
        start = max(depth * size, sequence.num_computed)
        tables = self.cache.tables(prefixes, start)
        snapshot = prefixes[depth - 1].snapshot if depth and start == depth * size else []
        shared = [block for table in tables for block in table if block != NO_BLOCK] + snapshot
        if not self._fits(sequence, shared):
            return False

        for block in shared:  # before any is evicted
            self.pool.share(block)
        for window, table in zip(self.layout.windows, tables, strict=True):
            for logical in range(self.layout.first_needed(window, start), len(table)):
                table[logical] = self._allocate() if table[logical] == NO_BLOCK else table[logical]
        sequence.block_table, *sequence.other_tables = tables
        # A new sequence reads no state, but from its second step on it needs room for two.
        sequence.states = {start: snapshot or self._allocate_state()}
        sequence.num_computed = start

        near_end = max(0, len(sequence) - PROMPT_TAIL) // size * size
        progress = Progress(prefixes[:depth], {near_end}, committed=start)
        if depth:
            progress.marks.add(depth * size)
            prefixes[depth - 1].is_wanted = True
        if len(prefixes) * size > start:
            progress.parting = prefixes[-1]
            progress.marks.add(len(prefixes) * size)
        self.progress[sequence] = progress
        return self.grow(sequence)

    def _fits(self, sequence: Sequence, shared: list[int]) -> bool:
        already_held = sum(self.pool.reference_count(block) > 0 for block in shared)
        return self.layout.blocks_needed(len(sequence)) - already_held <= self.pool.num_free

    def _find_prefixes(self, sequence: Sequence) -> tuple[list[Prefix], BlockKey | None]:
        """Those that the tree has seen, whatever is left of them; and the key that missed."""
        prefixes: list[Prefix] = []
        for _ in range(sequence.first_wanted_logits() // self.block_size):
            key = self._key_after(sequence, prefixes)
            if (prefix := self.cache.find(key)) is None:
                return prefixes, key
            prefixes.append(prefix)
        return prefixes, None

    def _key_after(self, sequence: Sequence, prefixes: list[Prefix]) -> BlockKey:
        parent = prefixes[-1].prefix_id if prefixes else EMPTY_PREFIX
        return self._key(sequence, len(prefixes), parent)

    # Before a step

    def grow(self, sequence: Sequence) -> bool:
        """A window gets blocks for one step only, or a long prompt would hold all its own."""
        self._release_states(sequence, keep=range(sequence.num_computed + 1))  # of a failed step
        last, filled = divmod(sequence.num_computed, self.block_size)
        tables = tables_of(sequence) if filled else []
        shared = [table for table in tables if self.pool.reference_count(table[last]) > 1]
        reach = min(len(sequence), sequence.num_computed + self.layout.token_budget)
        if not self._extend(sequence, reach, spare=len(shared)):
            return False
        for table in shared:  # copy-on-write
            source, table[last] = table[last], self._allocate()
            self.moves.append(Move("copy", source, table[last]))
            self.pool.release(source, keep_contents=False)
            self.copies += 1
        return True

    def prepare(self, chunks: list[Chunk]) -> None:
        """Snapshots take only blocks that the schedule left over, so they preempt nobody."""
        for chunk in chunks if self.layout.state_blocks else ():
            states = chunk.sequence.states
            states[chunk.end] = states.pop(max(states))  # `grow` could not know where it ends
            for mark in sorted(self.progress[chunk.sequence].marks):
                has_room = self.pool.num_free >= self.layout.state_blocks
                if self.enable_prefix_caching and chunk.start < mark < chunk.end and has_room:
                    states[mark] = self._allocate_state()

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Any draft token may be the last to be accepted, so each gets a state."""
        return length in sequence.states or self._extend(sequence, length)

    def _extend(self, sequence: Sequence, reach: int, spare: int = 0) -> bool:
        """Blocks for `reach` tokens and the state after them, if `spare` more are free too."""
        tables, size = tables_of(sequence), self.block_size
        lengths = [reach if window else max(reach, len(sequence)) for window in self.layout.windows]
        pairs = zip(tables, lengths, strict=True)
        missing = [max(0, blocks_for(length, size) - len(table)) for table, length in pairs]
        if sum(missing) + self.layout.state_blocks + spare > self.pool.num_free:
            return False
        for table, count in zip(tables, missing, strict=True):
            table += [self._allocate() for _ in range(count)]
        sequence.states[reach] = self._allocate_state()
        return True

    def next_key(self, sequence: Sequence) -> BlockKey | None:
        progress = self.progress.get(sequence)
        if progress is None or not self.enable_prefix_caching:
            return None
        is_full = (len(progress.prefixes) + 1) * self.block_size <= len(sequence)
        return self._key_after(sequence, progress.prefixes) if is_full else None

    # After it

    def cache_computed_blocks(self, sequence: Sequence) -> None:
        """Commit: cache what is whole, and give back what the next step will not read."""
        progress, count = self.progress[sequence], sequence.num_computed
        prefixes = progress.prefixes
        while len(prefixes) < count // self.block_size and (key := self.next_key(sequence)):
            prefix = self.cache.add(key, prefixes[-1] if prefixes else None)
            for group, table in enumerate(tables_of(sequence)):
                if table[len(prefixes)] != NO_BLOCK:
                    self.cache.add_block(prefix, group, table[len(prefixes)])
            prefixes.append(prefix)
        for position, state in sorted(sequence.states.items()):
            is_new = progress.committed < position <= count
            if state and is_new and self.enable_prefix_caching and position % self.block_size == 0:
                self._keep_snapshot(progress, position, state)
        self._release_states(sequence, keep=[count])
        self._release_outgrown(sequence, progress)
        progress.committed = count
        if progress.parting and progress.parting in prefixes:
            progress.parting = None

    def _keep_snapshot(self, progress: Progress, position: int, state: list[int]) -> None:
        """Nobody knows where an answer will end, so each whole block's replaces the last one's."""
        prefix, replaced = progress.prefixes[position // self.block_size - 1], progress.latest
        prefix.is_wanted |= position in progress.marks
        if not prefix.snapshot:
            self.cache.add_snapshot(prefix, state)
            progress.latest = prefix
            if replaced and replaced.snapshot and not replaced.is_wanted:
                self._forget(replaced.snapshot[0])

    def _release_outgrown(self, sequence: Sequence, progress: Progress) -> None:
        for window, table in zip(self.layout.windows, tables_of(sequence), strict=True):
            if window is None:
                continue
            first = self.layout.first_needed(window, progress.committed)
            for logical in range(first, self.layout.first_needed(window, sequence.num_computed)):
                block, table[logical] = table[logical], NO_BLOCK
                is_last_holder = self.pool.reference_count(block) == 1
                if is_last_holder and not self._is_near_a_mark(logical, window, progress.marks):
                    self.cache.forget(block)
                self._release([block])

    def _is_near_a_mark(self, logical: int, window: int, marks: set[int]) -> bool:
        """Within two windows before it, so that a prompt which parts a little earlier hits too."""
        start, end = logical * self.block_size, (logical + 1) * self.block_size
        return any(mark - 2 * window < end and start < mark + PROMPT_TAIL for mark in marks)

    def trim(self, sequence: Sequence) -> None:
        """Give back what only rejected draft tokens needed."""
        if (progress := self.progress.get(sequence)) is None:
            return
        if sequence.num_computed < progress.committed:  # a draft model's follower, after a failure
            self.free(sequence)
            return
        self._release_states(sequence, keep=range(sequence.num_computed + 1))
        for table in tables_of(sequence):
            while (len(table) - 1) * self.block_size >= len(sequence):
                self._release([table.pop()])

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.block_table, *child.other_tables = map(list, tables_of(parent))
        child.states = dict(parent.states)
        child.num_computed, child.num_cached_tokens = parent.num_computed, parent.num_cached_tokens
        for block in held_blocks(child):
            self.pool.share(block)
        if progress := self.progress.get(parent):
            self.progress[child] = replace(progress, prefixes=list(progress.prefixes))

    def free(self, sequence: Sequence) -> None:
        if progress := self.progress.pop(sequence, None):
            # What it left at its marks has been idle since then, and would be evicted too soon.
            for mark in sorted(progress.marks, reverse=True):
                prefixes = progress.prefixes[: mark // self.block_size]
                for block in self.cache.blocks_to_start(prefixes):
                    self._release_again(block)
        self._release_states(sequence, keep=())
        for blocks in reversed(list(zip_longest(*tables_of(sequence), fillvalue=NO_BLOCK))):
            self._release(blocks)
        sequence.block_table, sequence.other_tables, sequence.num_computed = [], [], 0

    def limit_prefix_cache(self, num_tokens: int) -> None:
        blocks = num_tokens // self.block_size * len(self.layout.windows)
        self.pool.enough_idle = blocks + IDLE_SNAPSHOTS * self.layout.state_blocks

    # The pool

    def _allocate(self) -> int:
        block = self.pool.allocate()
        self._forget(block)
        return block

    def _allocate_state(self) -> list[int]:
        return [self._allocate() for _ in range(self.layout.state_blocks)]

    def _forget(self, block: int) -> None:
        for gone in self.cache.forget(block):
            self._release_again(gone)

    def _release_again(self, block: int) -> None:
        """An idle block becomes the last to be evicted or, if it has left the cache, empty."""
        self.pool.share(block)
        self._release([block])

    def _release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block != NO_BLOCK:
                self.pool.release(block, keep_contents=block in self.cache)

    def _release_states(self, sequence: Sequence, keep: Container[int]) -> None:
        for position in [each for each in sequence.states if each not in keep]:
            self._release(sequence.states.pop(position))


def make_block_manager(
    num_blocks: int, layout: Layout, enable_prefix_caching: bool
) -> BlockManager:
    if layout.is_hybrid:
        return HybridBlockManager(num_blocks, layout, enable_prefix_caching)
    return BlockManager(num_blocks, layout.block_size, enable_prefix_caching)
