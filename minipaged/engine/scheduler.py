"""Continuous batching: before every step, decide who runs and for how many tokens."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from minipaged.memory.manager import BlockManager
from minipaged.sequence import Chunk, Sequence

# An ordered set, oldest first: a queue from whose middle an abort can remove in O(1).
Queue = OrderedDict[Sequence, None]
Forks = dict[Sequence, list[Sequence]]  # parent -> children


class Scheduler:
    """First come, first served. A step's work never depends on the length of the queue.

    Every request ends, since the oldest sequence that has work to do always runs. If need be, the
    pool is emptied for it, and alone every sequence fits.
    """

    def __init__(self, blocks: BlockManager, max_num_seqs: int, token_budget: int) -> None:
        self.blocks = blocks
        self.max_num_seqs = max_num_seqs  # the seats of a step
        self.token_budget = token_budget  # and its tokens
        self.running = Queue()  # these have blocks
        self.waiting = Queue()  # these have none
        self.seats_wanted = 0  # by both queues, for `stats` and for refusing calls when full
        self.preemptions = self.prefix_hit_tokens = 0
        # Each is told the victim and who needed room, while the victim still has its blocks.
        self.preemption_listeners: list[Callable[[Sequence, Sequence | None], None]] = []

    @property
    def num_seats(self) -> int:
        """A seat is of no use without a token."""
        return min(self.max_num_seqs, self.token_budget)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.seats_wanted += sequence.seats

    def schedule(self) -> list[Chunk]:
        preemptions_before = self.preemptions
        seated = self.grow_or_preempt()
        # After a preemption, admitting more would only cause another.
        if self.waiting and self.preemptions == preemptions_before:
            self.admit(seated)
        if self.running and not seated:
            self.preempt_held_beams()
            self.admit(seated)
        return self.chunk(seated)

    def grow_or_preempt(self) -> list[Sequence]:
        """Give running sequences their blocks, oldest first. Returns those that can run."""
        seated = take_seats(self.running, self.num_seats)
        for sequence in seated:
            while sequence in self.running and not self.blocks.grow(sequence):
                youngest = next(reversed(self.running))
                self.preempt(youngest, needed_by=sequence)
        return [sequence for sequence in seated if sequence in self.running]

    def admit(self, seated: list[Sequence]) -> None:
        """Add waiting sequences to `seated`, in order, while seats, tokens and blocks last."""
        seats = self.num_seats - sum(sequence.seats for sequence in seated)
        budget = self.token_budget - sum(sequence.num_pending for sequence in seated)
        being_filled = {self.blocks.next_key(sequence) for sequence in seated}
        for sequence in take_seats(self.waiting, seats):
            if budget <= 0:
                return
            hits, missed = self.blocks.find_prefix(sequence)
            if missed is not None and missed in being_filled:
                continue  # another sequence is computing that block: wait, and get a hit later
            if not self.blocks.admit(sequence, hits):
                return  # or shorter prompts could keep a long one out for ever
            self.start(sequence)
            seated.append(sequence)
            budget -= sequence.num_pending
            being_filled.add(self.blocks.next_key(sequence))

    def chunk(self, seated: list[Sequence]) -> list[Chunk]:
        """Share the token budget, in order. The rest of a long prompt comes in later steps."""
        chunks, budget = [], self.token_budget
        for sequence in seated:
            if count := min(sequence.num_pending, budget):
                chunks.append(Chunk(sequence, sequence.num_computed, sequence.num_computed + count))
                budget -= count
        return chunks

    def start(self, sequence: Sequence) -> None:
        """It has been given its blocks."""
        del self.waiting[sequence]
        self.running[sequence] = None
        if sequence.num_cached_tokens is None:  # finding its own blocks again is no saving
            sequence.num_cached_tokens = sequence.num_computed
            self.prefix_hit_tokens += sequence.num_computed

    def preempt(self, victim: Sequence, needed_by: Sequence | None) -> None:
        """The victim keeps its tokens. Unless its K/V is swapped out, they return as a prompt."""
        for listener in self.preemption_listeners:
            listener(victim, needed_by)
        self.blocks.evict(victim)
        del self.running[victim]
        push_front(self.waiting, victim)
        self.preemptions += 1

    def preempt_held_beams(self) -> None:
        """When nothing can run: they wait for their siblings, who wait for their blocks."""
        for beam in reversed(list(self.running)):
            self.preempt(beam, needed_by=None)

    def mark_computed(self, sequence: Sequence, num_computed: int) -> None:
        sequence.num_computed = num_computed
        self.blocks.cache_computed_blocks(sequence)

    def fork(self, forks: Forks) -> None:
        """Samples or beams branch off. They share their parent's blocks, and its place in line."""
        for parent, children in forks.items():
            for child in children:
                self.blocks.fork(parent, child)
                child.call_id = parent.call_id
            self.seats_wanted += 1 + len(children) - parent.seats
            parent.seats = 1
        insert_children(self.running, forks)
        insert_children(self.waiting, forks)

    def remove(self, sequence: Sequence) -> None:
        """It has finished, or was aborted."""
        self.running.pop(sequence, None)
        self.waiting.pop(sequence, None)
        self.seats_wanted -= sequence.seats
        self.blocks.free(sequence)


def take_seats(queue: Iterable[Sequence], seats: int) -> list[Sequence]:
    """The front of a queue, as far as the seats go. Held beams have nothing to compute."""
    seated = []
    for sequence in queue:
        if seats <= 0:
            break
        if not sequence.is_held:
            seated.append(sequence)
            seats -= sequence.seats
    return seated


def push_front(queue: Queue, sequence: Sequence) -> None:
    queue[sequence] = None
    queue.move_to_end(sequence, last=False)


def insert_children(queue: Queue, forks: Forks) -> None:
    """Take the front off the queue as far as the last parent, and put it back with the children."""
    parents_left, front = sum(parent in queue for parent in forks), []
    while parents_left:
        sequence, _ = queue.popitem(last=False)
        front += [sequence, *forks.get(sequence, [])]
        if sequence in forks:
            parents_left -= 1
    for sequence in reversed(front):
        push_front(queue, sequence)
