"""Continuous batching: before every step, decide who runs and for how many tokens."""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import chain, count, islice

from minipaged.engine.fairness import Budget, Call, Queue, choose_victim, fair_order
from minipaged.memory.manager import BlockManager
from minipaged.memory.prefix_cache import BlockKey
from minipaged.sequence import Chunk, Sequence


class Scheduler:
    """`fairness.py` says whose turn it is. A step's work never depends on the queue's length."""

    def __init__(self, blocks: BlockManager, max_num_seqs: int, token_budget: int) -> None:
        self.blocks = blocks
        self.max_num_seqs = max_num_seqs
        self.token_budget = token_budget
        self.running, self.waiting = Queue(), Queue()  # those with blocks, and those without
        self.calls: OrderedDict[Hashable, Call] = OrderedDict()  # each has its part of both queues
        self.seats_wanted = self.preemptions = self.prefix_hit_tokens = 0
        self._clock = count(1)
        self._pool_is_full = False  # in this step; admitting more would only cause preemptions

    def schedule(self) -> list[Chunk]:
        chunks: dict[Sequence, Chunk] = {}
        being_filled: set[BlockKey | None] = set()
        self._pool_is_full = False
        for sequence, budget in self._in_turn():
            if budget.tokens and (
                self._grow(sequence, chunks)
                if sequence in self.running
                else self._admit(sequence, chunks, being_filled)
            ):
                start = sequence.num_computed
                end = min(len(sequence.token_ids), start + budget.tokens)
                chunks[sequence] = Chunk(sequence, start, end)
                budget.tokens -= end - start
                if self.waiting:
                    being_filled.add(self.blocks.next_key(sequence))
        if not chunks and self.running:  # only held beams have blocks, and their siblings need them
            while self._preempt(chunks):
                pass
            return self.schedule()
        return list(chunks.values())

    def _in_turn(self) -> list[tuple[Sequence, Budget]]:
        calls = self._active_calls()
        if all(call.is_single for call in calls):  # the fair order is then that of the two queues
            budget, in_line = Budget(self.token_budget), chain(self.running, self.waiting)
            return [(sequence, budget) for sequence in islice(in_line, len(calls))]
        return fair_order(calls, self.max_num_seqs, self.token_budget)

    def _active_calls(self) -> list[Call]:
        return list(islice(self.calls.values(), min(self.max_num_seqs, self.token_budget)))

    def _grow(self, sequence: Sequence, chunks: dict[Sequence, Chunk]) -> bool:
        """Find room for its next token. False if it was itself preempted for that."""
        while not self.blocks.grow(sequence):
            if self._preempt(chunks) is sequence:
                return False
        return True

    def _admit(
        self, sequence: Sequence, chunks: dict[Sequence, Chunk], being_filled: set[BlockKey | None]
    ) -> bool:
        if self._pool_is_full:
            return False
        hits, missed = self.blocks.find_prefix(sequence)
        if missed is not None and missed in being_filled:
            return False  # another sequence is computing that block: wait, and get a hit later
        call = self.calls[sequence.call_id]
        while not self.blocks.admit(sequence, hits):
            self._pool_is_full = True  # or shorter prompts could keep a long one out for ever
            if not self._preempt(chunks, more_than=len(call.running) + 1):
                return False
        if not call.running:
            call.turn = next(self._clock)
        del self.waiting[sequence], call.waiting[sequence]
        self.running[sequence] = call.running[sequence] = None
        if sequence.num_cached_tokens is None:  # finding its own blocks again is no saving
            sequence.num_cached_tokens = sequence.num_computed
            self.prefix_hit_tokens += sequence.num_computed
        return True

    def _preempt(self, chunks: dict[Sequence, Chunk], more_than: int = 0) -> Sequence | None:
        """The victim keeps its tokens. Unless its K/V is swapped out, they return as a prompt."""
        victim = choose_victim(self._active_calls(), chunks, more_than)
        if victim is not None:
            self.blocks.evict(victim)
            call = self.calls[victim.call_id]
            for queues in (self, call):
                del queues.running[victim]
                queues.waiting[victim] = None
                queues.waiting.move_to_end(victim, last=False)
            if not call.running:
                call.turn = -next(self._clock)  # before every other waiting call
            self.preemptions += 1
            self._pool_is_full = True
        return victim

    def mark_computed(self, chunk: Chunk, num_accepted: int | None = None) -> None:
        """K/V past the first `num_accepted` tokens does not count, and will be overwritten."""
        chunk.sequence.num_computed = (
            chunk.end if num_accepted is None else min(chunk.end, num_accepted)
        )
        self.blocks.cache_computed_blocks(chunk.sequence)

    def add(self, sequence: Sequence) -> None:
        if sequence.call_id not in self.calls:
            self.calls[sequence.call_id] = Call(turn=next(self._clock))
        call = self.calls[sequence.call_id]
        self.waiting[sequence] = call.waiting[sequence] = None
        self._want_seats(call, sequence.seats)

    def fork(self, forks: dict[Sequence, list[Sequence]]) -> None:
        """Parents, all of one call -> children. A child shares its parent's blocks and its age."""
        for parent, children in forks.items():
            call = self.calls[parent.call_id]
            self._want_seats(call, 1 + len(children) - parent.seats)
            parent.seats = 1
            for child in children:
                child.call_id = parent.call_id
                self.blocks.fork(parent, child)
                (self.running if parent in self.running else self.waiting)[child] = None
        call.insert_after_parents(forks)

    def remove(self, sequence: Sequence) -> None:
        """The sequence finished or was aborted."""
        call = self.calls[sequence.call_id]
        for queue in (self.running, self.waiting, call.running, call.waiting):
            queue.pop(sequence, None)
        self._want_seats(call, -sequence.seats)
        if not call.seats_wanted:
            del self.calls[sequence.call_id]
        self.blocks.free(sequence)

    def _want_seats(self, call: Call, change: int) -> None:
        self.seats_wanted += change
        call.seats_wanted += change
        call.is_single &= call.seats_wanted <= 1
