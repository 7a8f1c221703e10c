"""The policy between calls: equal shares. Within a call it stays first come, first served.

A call is one `generate`, one HTTP request or one `add_request`. Each of its samples and beams takes
one of a step's seats. When seats or tokens are short, calls get equal shares, and a sequence beyond
its call's share is paused: it keeps its blocks, and waits. When blocks are short, the call with the
most running sequences loses one, and the call with the fewest is admitted first.

Why every request still ends. Call the first of a call's sequences that has work to do its leader.

1. Every active call can have a seat and a token. They are the oldest, so a call stays active until
   it ends.
2. Waiting leaders are admitted in turn. While one does not fit, nothing is admitted after it. The
   pool therefore drains, and alone every sequence fits.
3. A leader is preempted only when no other kind of sequence has blocks, and then the leader that
   started last goes first. So the one that started first runs in every step, and finishes.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

from minipaged.engine.scheduler import Queue, take_seats
from minipaged.sequence import Sequence


@dataclass(eq=False)
class CallQueues:
    """One call's part of the scheduler's two queues."""

    turn: int  # orders calls: when it arrived, or last went from holding no blocks to holding some
    running: Queue = field(default_factory=Queue)
    waiting: Queue = field(default_factory=Queue)
    seats_wanted: int = 0
    is_single: bool = True  # it has never wanted a second seat

    def want_seats(self, change: int) -> None:
        self.seats_wanted += change
        if self.seats_wanted > 1:
            self.is_single = False

    def leader(self) -> Sequence:
        """Of the running sequences. If all are held beams, the oldest of those."""
        with_work = (sequence for sequence in self.running if not sequence.is_held)
        return next(with_work, next(iter(self.running)))

    def youngest(self) -> Sequence:
        """Of the running sequences. But held beams go before the leader, however young that is."""
        leader = self.leader()
        return next((each for each in reversed(self.running) if each is not leader), leader)

    def oldest(self, count: int) -> list[Sequence]:
        """The running sequences that would be the last to be preempted."""
        leader = self.leader()
        others = (sequence for sequence in self.running if sequence is not leader)
        return [leader, *islice(others, count - 1)]


@dataclass
class Budget:
    tokens: int  # left to spend in this step


def fair_order(calls: list[CallQueues], seats: int, tokens: int) -> list[tuple[Sequence, Budget]]:
    """The sequences that get a seat, each with the budget that it draws on.

    The order is round-robin: every call's first sequence, then every call's second, and so on.
    """
    seat_shares = equal_shares(seats, [call.seats_wanted for call in calls])
    seated = [
        take_seats(chain(call.running, call.waiting), share)
        for call, share in zip(calls, seat_shares, strict=True)
    ]
    pending = [sum(sequence.num_pending for sequence in group) for group in seated]
    # Single-sequence calls combine their shares. Two prompts then finish one after the other,
    # rather than both as late as the second.
    combined, entries = Budget(0), []
    for call, group, share in zip(calls, seated, equal_shares(tokens, pending), strict=True):
        budget = combined if call.is_single else Budget(0)
        budget.tokens += share
        for rank, sequence in enumerate(group):
            priority = rank, sequence in call.waiting, call.turn
            entries.append((priority, sequence, budget))
    return [(sequence, budget) for _, sequence, budget in sorted(entries)]


def equal_shares(total: int, demands: list[int]) -> list[int]:
    """Max-min fair: what a small demand leaves of its share is divided among the larger ones."""
    shares = [0] * len(demands)
    smallest_first = sorted(range(len(demands)), key=lambda index: demands[index])
    for num_served, index in enumerate(smallest_first):
        shares[index] = min(demands[index], total // (len(demands) - num_served))
        total -= shares[index]
    return shares


def paused_in_turn(calls: list[CallQueues], scheduled: Container[Sequence]) -> Iterator[Sequence]:
    """Every call's first paused sequence, then every call's second, and so on."""
    paused = [
        (each for each in call.running if each not in scheduled and not each.is_held)
        for call in calls
    ]
    for one_of_each in zip_longest(*paused):
        for sequence in one_of_each:
            if sequence is not None:  # unless that call has no more
                yield sequence


def largest_first(calls: list[CallQueues], fewest_running: int = 1) -> list[CallQueues]:
    """The order in which calls lose a sequence. Of two as large, the later to start is first."""
    calls = [call for call in calls if len(call.running) >= fewest_running]
    return sorted(calls, key=lambda call: (len(call.running), call.turn), reverse=True)


def choose_victim(
    calls: list[CallQueues], scheduled: Container[Sequence], fewest_running: int = 1
) -> Sequence | None:
    """The youngest of the call with the most running, but never one that is in this step."""
    for call in largest_first(calls, fewest_running):
        if (youngest := call.youngest()) not in scheduled:
            return youngest
    return None
