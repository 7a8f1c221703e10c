"""The scheduling policy: fair between calls, and first come, first served within a call.

A call is one `generate`, one HTTP request or one `add_request`. Each of its samples and beams takes
one of a step's `max_num_seqs` seats. When seats or tokens are short, calls get equal shares, and a
sequence beyond its call's share is paused: it keeps its blocks, and waits. When blocks are short,
the call with the most running sequences loses one, and the call with the fewest is admitted first.

Why every request ends. Call the first of a call's sequences that has work to do its leader.

1. Only the oldest calls are active, few enough that each can have a seat and a token. A call stays
   active until it ends.
2. Waiting leaders are admitted in turn. While one does not fit, nothing is admitted after it. The
   pool therefore drains, and alone every sequence fits.
3. A leader is preempted only when no other kind of sequence has blocks, and then the leader that
   started last goes first. So the one that started first runs in every step, and finishes.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import chain

from minipaged.sequence import Sequence

# An ordered set, oldest first: a queue from whose middle an abort can remove in O(1).
Queue = OrderedDict[Sequence, None]


@dataclass(eq=False)
class Call:
    turn: int  # orders calls: when it arrived, or last went from holding no blocks to holding some
    running: Queue = field(default_factory=Queue)
    waiting: Queue = field(default_factory=Queue)
    seats_wanted: int = 0
    is_single: bool = True  # it has never wanted a second seat

    def first_in_line(self, seats: int) -> list[Sequence]:
        seated = []
        for sequence in chain(self.running, self.waiting):
            if seats <= 0:
                break
            if not sequence.is_held:
                seated.append(sequence)
                seats -= sequence.seats
        return seated

    def insert_after_parents(self, forks: dict[Sequence, list[Sequence]]) -> None:
        for queue in (self.running, self.waiting):
            parents_left, front = sum(parent in queue for parent in forks), []
            while parents_left:
                sequence, _ = queue.popitem(last=False)
                front += [sequence, *forks.get(sequence, ())]
                parents_left -= sequence in forks
            for sequence in reversed(front):
                queue[sequence] = None
                queue.move_to_end(sequence, last=False)

    def next_victim(self) -> Sequence:
        """Its youngest running sequence. Held beams go before the leader, however young that is."""
        leader = next((sequence for sequence in self.running if not sequence.is_held), None)
        others = (sequence for sequence in reversed(self.running) if sequence is not leader)
        return next(others, next(iter(self.running)))


@dataclass
class Budget:
    tokens: int  # left to spend in this step


def fair_order(calls: list[Call], seats: int, tokens: int) -> list[tuple[Sequence, Budget]]:
    """The sequences that get a seat, each with the budget that it draws on.

    The order is round-robin: every call's first sequence, then every call's second, and so on.
    """
    seat_shares = equal_shares(seats, [call.seats_wanted for call in calls])
    seated = list(map(Call.first_in_line, calls, seat_shares))
    uncomputed = [sum(len(each) - each.num_computed for each in group) for group in seated]
    # Calls of one sequence pool their shares. Two prompts then finish one after the other, rather
    # than both as late as the second.
    pooled, entries = Budget(0), []
    for call, group, share in zip(calls, seated, equal_shares(tokens, uncomputed), strict=True):
        budget = pooled if call.is_single else Budget(0)
        budget.tokens += share
        for rank, sequence in enumerate(group):
            entries.append((rank, sequence in call.waiting, call.turn, sequence, budget))
    return [entry[3:] for entry in sorted(entries)]


def equal_shares(total: int, demands: list[int]) -> list[int]:
    """Max-min fair: what a small demand leaves of its share is divided among the larger ones."""
    shares = [0] * len(demands)
    for served, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], total // (len(demands) - served))
        total -= shares[index]
    return shares


def choose_victim(
    calls: Iterable[Call], scheduled: Container[Sequence], more_than: int = 0
) -> Sequence | None:
    """From the call with the most running sequences, if that is `more_than` so many."""
    holders = [call for call in calls if len(call.running) > more_than]
    holders.sort(key=lambda call: (len(call.running), call.turn), reverse=True)
    victims = (call.next_victim() for call in holders)
    return next((victim for victim in victims if victim not in scheduled), None)
