"""The scheduler for several calls at once. It carries out the policy in `fairness.py`."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from itertools import count, islice

from minipaged.engine.fairness import CallQueues, choose_victim, fair_order, paused_in_turn
from minipaged.engine.scheduler import Forks, Scheduler, insert_children, push_front
from minipaged.memory.layout import held_blocks
from minipaged.memory.prefix_cache import BlockKey, CachedBlock
from minipaged.sequence import Chunk, Sequence


class FairScheduler(Scheduler):
    """It also keeps the two queues for each call."""

    def __init__(self, plain: Scheduler) -> None:
        """Take over from a scheduler whose sequences are all of one call."""
        super().__init__(plain.blocks, plain.max_num_seqs, plain.token_budget)
        self.preemptions, self.prefix_hit_tokens = plain.preemptions, plain.prefix_hit_tokens
        self.preemption_listeners = plain.preemption_listeners
        self.by_call: OrderedDict[Hashable, CallQueues] = OrderedDict()  # in order of arrival
        self._clock = count(1)
        for sequence in plain.running:
            self.add(sequence)
            self.start(sequence)
        for sequence in plain.waiting:
            self.add(sequence)

    def active_calls(self) -> list[CallQueues]:
        """The oldest calls, few enough that each can have a seat and a token. Only they run."""
        return list(islice(self.by_call.values(), self.num_seats))

    def is_contested(self) -> bool:
        """For one call, or for calls of one sequence each, first come, first served is fair."""
        return len(self.by_call) > 1 and not all(call.is_single for call in self.active_calls())

    def schedule(self) -> list[Chunk]:
        if not self.is_contested():
            return super().schedule()
        chunks = FairStep(self).plan()
        if self.running and not chunks:  # held beams have the blocks that their siblings need
            while beam := choose_victim(self.active_calls(), scheduled=()):
                self.preempt(beam, needed_by=None)
            chunks = FairStep(self).plan()
        return chunks

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        if sequence.call_id not in self.by_call:
            self.by_call[sequence.call_id] = CallQueues(turn=next(self._clock))
        call = self.by_call[sequence.call_id]
        call.waiting[sequence] = None
        call.want_seats(sequence.seats)

    def start(self, sequence: Sequence) -> None:
        super().start(sequence)
        call = self.by_call[sequence.call_id]
        if not call.running:
            call.turn = next(self._clock)
        del call.waiting[sequence]
        call.running[sequence] = None

    def preempt(self, victim: Sequence, needed_by: Sequence | None) -> None:
        super().preempt(victim, needed_by)
        call = self.by_call[victim.call_id]
        del call.running[victim]
        push_front(call.waiting, victim)
        if not call.running:
            call.turn = -next(self._clock)  # before every other waiting call

    def fork(self, forks: Forks) -> None:
        forks_of: dict[CallQueues, Forks] = defaultdict(dict)
        for parent, children in forks.items():
            call = self.by_call[parent.call_id]
            call.want_seats(1 + len(children) - parent.seats)
            forks_of[call][parent] = children
        for call, own_forks in forks_of.items():
            insert_children(call.running, own_forks)
            insert_children(call.waiting, own_forks)
        super().fork(forks)

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        call = self.by_call[sequence.call_id]
        call.running.pop(sequence, None)
        call.waiting.pop(sequence, None)
        call.want_seats(-sequence.seats)
        if not call.seats_wanted:
            del self.by_call[sequence.call_id]


class FairStep:
    """One step's schedule. The rules are `Scheduler`'s, applied to one sequence at a time."""

    def __init__(self, scheduler: FairScheduler) -> None:
        self.scheduler, self.blocks = scheduler, scheduler.blocks
        self.calls = scheduler.active_calls()
        self.chunks: dict[Sequence, Chunk] = {}
        self.being_filled: set[BlockKey | None] = set()  # the blocks that those chunks compute
        self.pool_is_full = False  # then nobody else is admitted

    def plan(self) -> list[Chunk]:
        scheduler = self.scheduler
        in_order = fair_order(self.calls, scheduler.max_num_seqs, scheduler.token_budget)
        for sequence, budget in in_order:
            get_blocks = self._grow if sequence in scheduler.running else self._admit
            if budget.tokens and get_blocks(sequence):
                count = min(sequence.num_pending, budget.tokens)
                self._add_chunk(sequence, count)
                budget.tokens -= count
                if scheduler.waiting:
                    self.being_filled.add(self.blocks.next_key(sequence))
        self._pass_on_unused_shares()
        return list(self.chunks.values())

    def _add_chunk(self, sequence: Sequence, count: int) -> None:
        start = sequence.num_computed
        self.chunks[sequence] = Chunk(sequence, start, start + count)

    def _grow(self, sequence: Sequence) -> bool:
        """False if it was itself preempted."""
        while sequence in self.scheduler.running and not self.blocks.grow(sequence):
            self._preempt(needed_by=sequence)
        return sequence in self.scheduler.running

    def _admit(self, sequence: Sequence) -> bool:
        if self.pool_is_full:
            return False
        hits, missed = self.blocks.find_prefix(sequence)
        if missed is not None and missed in self.being_filled:
            return False
        if not self.blocks.admit(sequence, hits):
            self.pool_is_full = True
            if not self._admit_by_preempting(sequence, hits):
                return False
        self.scheduler.start(sequence)
        return True

    def _admit_by_preempting(self, sequence: Sequence, hits: list[CachedBlock]) -> bool:
        """A larger call gives up blocks for it, down to as many sequences as its own will have."""
        spared = len(self.scheduler.by_call[sequence.call_id].running) + 1  # in each call
        if not self._can_make_room(sequence, hits, spared):
            return False
        while not self.blocks.admit(sequence, hits):
            if not self._preempt(needed_by=sequence, fewest_running=spared + 1):
                return False
        return True

    def _can_make_room(self, sequence: Sequence, hits: list[CachedBlock], spared: int) -> bool:
        """Whether it would fit if every possible victim went. If not, preempting wastes work."""
        if choose_victim(self.calls, self.chunks, spared + 1) is None:
            return False
        staying = list(self.chunks)
        for call in self.calls:
            if call.running:
                staying += call.oldest(spared)
        kept = {block for each in staying for block in held_blocks(each)}
        kept -= {hit.block for hit in hits}  # it would share those
        needed = self.blocks.layout.blocks_needed(len(sequence))
        return len(kept) + needed <= self.blocks.pool.num_blocks

    def _preempt(self, needed_by: Sequence, fewest_running: int = 1) -> bool:
        """False if there is no victim."""
        victim = choose_victim(self.calls, self.chunks, fewest_running)
        if victim is None:
            return False
        self.scheduler.preempt(victim, needed_by)
        self.pool_is_full = True
        return True

    def _pass_on_unused_shares(self) -> None:
        """A call uses less than its share if it is not admitted, or finds its prompt in the cache.

        What is left goes to paused sequences, and then to prompts that were cut short.
        """
        seats = self.scheduler.max_num_seqs - sum(sequence.seats for sequence in self.chunks)
        tokens = self.scheduler.token_budget - sum(map(len, self.chunks.values()))
        for sequence in paused_in_turn(self.calls, self.chunks):
            if seats <= 0 or tokens == 0 or not self.blocks.grow(sequence):
                break
            self._add_chunk(sequence, 1)
            seats -= sequence.seats
            tokens -= 1
        for chunk in self.chunks.values():
            more = min(tokens, len(chunk.sequence) - chunk.end)
            chunk.end += more
            tokens -= more
