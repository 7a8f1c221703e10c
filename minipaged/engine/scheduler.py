"""Continuous batching: before every step, decide who runs and for how many tokens."""

import sys

from minipaged.engine import fairness
from minipaged.engine.queues import Queues
from minipaged.memory.manager import BlockManager
from minipaged.memory.prefix_cache import BlockKey
from minipaged.sequence import Chunk, Sequence


class Scheduler(Queues):
    """Within a call, running sequences go first, and the youngest is the one to be preempted.

    `fairness.py` interleaves the calls. A step's work never depends on the length of the queue.
    """

    def __init__(self, blocks: BlockManager, max_num_seqs: int, token_budget: int) -> None:
        super().__init__(max_num_seqs, token_budget)
        self.blocks = blocks
        self.preemptions = self.prefix_hit_tokens = 0
        self.preempted: list[fairness.Preemption] = []  # in this step, for the trace to explain

    def schedule(self) -> list[Chunk]:
        self._chunks: dict[Sequence, Chunk] = {}
        self._being_filled: set[BlockKey | None] = set()  # the blocks that those chunks compute
        self._pool_is_full = False
        self.preempted = []
        for sequence, budget in fairness.fair_order(self):
            if not budget.tokens:
                continue
            has_blocks = self._grow(sequence) if sequence in self.running else self._admit(sequence)
            if has_blocks:
                start, end = sequence.num_computed, len(sequence.token_ids)
                if end - start > budget.tokens:  # chunked prefill: the rest comes in later steps
                    end = start + budget.tokens
                self._chunks[sequence] = Chunk(sequence, start, end)
                budget.tokens -= end - start
                if self.waiting:
                    self._being_filled.add(self.blocks.next_key(sequence))
        fairness.pass_on_unused_shares(self, self.blocks, self._chunks)
        if self.running and not self._chunks:  # held beams have the blocks that their siblings need
            while self._preempt():
                pass
            preempted = self.preempted
            self.schedule()  # again, now that the pool is empty
            self.preempted = preempted
        return list(self._chunks.values())

    def _grow(self, sequence: Sequence) -> bool:
        """Find room for its next token. False if it was itself preempted for that."""
        while not self.blocks.grow(sequence):
            if self._preempt(sequence) is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence) -> bool:
        if self._pool_is_full:
            return False
        hits, missed = self.blocks.find_prefix(sequence)
        if missed is not None and missed in self._being_filled:
            return False  # another sequence is computing that block: wait, and get a hit later
        if not self.blocks.admit(sequence, hits):
            self._pool_is_full = True  # or shorter prompts could keep a long one out for ever
            if not fairness.can_make_room(self, self.blocks, self._chunks, sequence, hits):
                return False  # only a larger call gives up blocks for it, and only if that helps
            while not self.blocks.admit(sequence, hits):
                if not self._preempt(sequence):
                    return False
        self.move_to_running(sequence)
        if sequence.num_cached_tokens is None:  # finding its own blocks again is no saving
            sequence.num_cached_tokens = sequence.num_computed
            self.prefix_hit_tokens += sequence.num_computed
        return True

    def _preempt(self, needed_by: Sequence | None = None) -> Sequence | None:
        """The victim keeps its tokens. Unless its K/V is swapped out, they return as a prompt."""
        to_admit = needed_by if needed_by in self.waiting else None
        if victim := fairness.choose_victim(self, self._chunks, to_admit):
            self.preempted.append(
                fairness.describe_preemption(self, self.blocks, victim, needed_by)
            )
            self.blocks.evict(victim)
            self.move_to_front_of_waiting(victim)
            self.preemptions += 1
            self._pool_is_full = True  # admitting more now would only cause more preemptions
        return victim

    def mark_computed(self, chunk: Chunk, at_most: int = sys.maxsize) -> None:
        """K/V past the sequence's first `at_most` tokens is rejected, and will be overwritten."""
        chunk.sequence.num_computed = chunk.end if chunk.end < at_most else at_most
        self.blocks.cache_computed_blocks(chunk.sequence)

    def fork(self, forks: dict[Sequence, list[Sequence]]) -> None:
        for parent, children in forks.items():
            for child in children:
                self.blocks.fork(parent, child)
        self.add_children(forks)

    def remove(self, sequence: Sequence) -> None:
        """The sequence finished or was aborted."""
        self.discard(sequence)
        self.blocks.free(sequence)
