"""The scheduler's two queues, kept both as a whole and for each call."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count, islice

from minipaged.sequence import Sequence

# An ordered set, oldest first: a queue from whose middle an abort can remove in O(1).
Queue = OrderedDict[Sequence, None]


@dataclass(eq=False)
class Call:
    """The sequences of one `generate`, one HTTP request or one `add_request`."""

    turn: int  # orders calls: when it arrived, or last went from holding no blocks to holding some
    running: Queue = field(default_factory=Queue)
    waiting: Queue = field(default_factory=Queue)
    seats_wanted: int = 0
    is_single: bool = True  # it has never wanted a second seat


class Queues:
    def __init__(self, max_num_seqs: int, token_budget: int) -> None:
        self.max_num_seqs = max_num_seqs  # the seats of a step
        self.token_budget = token_budget  # and its tokens
        self.running = Queue()  # sequences with blocks, including those that are paused
        self.waiting = Queue()
        self.by_call: OrderedDict[Hashable, Call] = OrderedDict()  # in order of arrival
        self.seats_wanted = 0
        self._clock = count(1)

    @property
    def num_seated(self) -> int:
        return min(len(self.running), self.max_num_seqs)

    def active_calls(self) -> list[Call]:
        """The oldest calls, few enough that each can have a seat and a token. Only they run."""
        return list(islice(self.by_call.values(), min(self.max_num_seqs, self.token_budget)))

    def add(self, sequence: Sequence) -> None:
        if sequence.call_id not in self.by_call:
            self.by_call[sequence.call_id] = Call(turn=next(self._clock))
        call = self.by_call[sequence.call_id]
        self.waiting[sequence] = call.waiting[sequence] = None
        self._want_seats(call, sequence.seats)

    def move_to_running(self, sequence: Sequence) -> None:
        call = self.by_call[sequence.call_id]
        if not call.running:
            call.turn = next(self._clock)
        del self.waiting[sequence], call.waiting[sequence]
        self.running[sequence] = call.running[sequence] = None

    def move_to_front_of_waiting(self, sequence: Sequence) -> None:
        call = self.by_call[sequence.call_id]
        del self.running[sequence], call.running[sequence]
        _push_front(self.waiting, [sequence])
        _push_front(call.waiting, [sequence])
        if not call.running:
            call.turn = -next(self._clock)  # before every other waiting call

    def add_children(self, forks: dict[Sequence, list[Sequence]]) -> None:
        """Parents, all of one call -> children. In that call, a child follows its parent."""
        call = self.by_call[next(iter(forks)).call_id]
        for parent, children in forks.items():
            self._want_seats(call, 1 + len(children) - parent.seats)
            parent.seats = 1
            for child in children:
                child.call_id = parent.call_id
                (self.running if parent in self.running else self.waiting)[child] = None
        for queue in (call.running, call.waiting):
            parents_left, front = sum(parent in queue for parent in forks), []
            while parents_left:
                sequence, _ = queue.popitem(last=False)
                front += [sequence, *forks.get(sequence, ())]
                parents_left -= sequence in forks
            _push_front(queue, front)

    def discard(self, sequence: Sequence) -> None:
        call = self.by_call[sequence.call_id]
        for queue in (self.running, self.waiting, call.running, call.waiting):
            queue.pop(sequence, None)
        self._want_seats(call, -sequence.seats)
        if not call.seats_wanted:
            del self.by_call[sequence.call_id]

    def _want_seats(self, call: Call, change: int) -> None:
        self.seats_wanted += change
        call.seats_wanted += change
        call.is_single &= call.seats_wanted <= 1


def _push_front(queue: Queue, sequences: list[Sequence]) -> None:
    for sequence in reversed(sequences):
        queue[sequence] = None
        queue.move_to_end(sequence, last=False)
