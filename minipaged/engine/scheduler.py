"""Continuous batching: before every step, decide who runs and for how many tokens."""

from collections import OrderedDict
from itertools import islice, takewhile

from minipaged.memory.manager import BlockManager
from minipaged.sequence import Chunk, Sequence


class Scheduler:
    """First come, first served. A step's work depends on its batch, never on the queue's length.

    Age counts from admission. The oldest sequence with work to do advances, since alone it always
    fits. So it finishes, the next becomes the oldest, and every sequence ends.
    """

    def __init__(self, blocks: BlockManager, max_num_seqs: int, token_budget: int) -> None:
        self.blocks = blocks
        self.max_num_seqs = max_num_seqs
        self.token_budget = token_budget
        # Ordered sets, oldest first: queues from whose middle an abort can remove in O(1).
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = 0
        self.prefix_hit_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        """The children share the parent's blocks, and are as old as it is."""
        queue = self.running if parent in self.running else self.waiting
        older = list(takewhile(lambda sequence: sequence is not parent, queue))
        for child in children:
            self.blocks.fork(parent, child)
            queue[child] = None
        for sequence in reversed([*older, parent, *children]):
            queue.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        """The sequence finished or was aborted."""
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.blocks.free(sequence)

    def schedule(self) -> list[Chunk]:
        """Running sequences go first. Waiting ones get what is left of the budget and the pool."""
        preemptions_before = self.preemptions
        chunks = self._continue_running()
        if self.preemptions == preemptions_before:  # else the pool is full: admitting would thrash
            seats = self.max_num_seqs - len(chunks)
            chunks += self._admit_waiting(seats, self.token_budget - sum(map(len, chunks)))
        if not chunks and self.running:  # only held beams are left, and their siblings need room
            while self.running:
                self._preempt_youngest()
            return self.schedule()
        return chunks

    def mark_computed(self, chunk: Chunk) -> None:
        chunk.sequence.num_computed = chunk.end
        self.blocks.cache_computed_blocks(chunk.sequence)

    def _continue_running(self) -> list[Chunk]:
        # A prompt that is split takes all the remaining budget, so nobody is admitted after it.
        # It is therefore last in line, and never delays a decode.
        chunks: list[Chunk] = []
        budget = self.token_budget
        for sequence in [sequence for sequence in self.running if not sequence.is_held]:
            if budget == 0 or len(chunks) == self.max_num_seqs:
                break  # forks can outnumber a step; the rest keep their blocks and go later
            while sequence in self.running and not self.blocks.grow(sequence):
                self._preempt_youngest()
            if sequence not in self.running:
                break
            chunks.append(next_chunk(sequence, budget))
            budget -= len(chunks[-1])
        return chunks

    def _preempt_youngest(self) -> None:
        """It keeps its tokens. Unless its K/V is swapped out, they return as one long prompt."""
        sequence, _ = self.running.popitem()
        self.blocks.evict(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _admit_waiting(self, seats: int, budget: int) -> list[Chunk]:
        chunks = []
        being_filled = {self.blocks.next_key(sequence) for sequence in self.running}
        ready = (sequence for sequence in self.waiting if not sequence.is_held)
        for sequence in islice(ready, min(seats, len(self.waiting))):  # never the whole queue
            if budget == 0:
                break
            hits, missed = self.blocks.find_prefix(sequence)
            if missed is not None and missed in being_filled:
                continue  # another is computing this very block: step aside, and get a hit later
            if not self.blocks.admit(sequence, hits):
                break  # if shorter prompts could take its blocks, a long one might wait for ever
            self.running[sequence] = None
            being_filled.add(self.blocks.next_key(sequence))
            if sequence.num_cached_tokens is None:  # finding its own blocks again is no saving
                sequence.num_cached_tokens = sequence.num_computed
                self.prefix_hit_tokens += sequence.num_computed
            chunks.append(next_chunk(sequence, budget))
            budget -= len(chunks[-1])
        for chunk in chunks:
            del self.waiting[chunk.sequence]
        return chunks


def next_chunk(sequence: Sequence, budget: int) -> Chunk:
    start = sequence.num_computed
    return Chunk(sequence, start, min(len(sequence), start + budget))
