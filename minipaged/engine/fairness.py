"""The scheduling policy: fair between calls, and first come, first served within a call.

A call is one `generate`, one HTTP request or one `add_request`. Each of its samples and beams takes
one of a step's `max_num_seqs` seats. When seats or tokens are short, calls get equal shares, and a
sequence beyond its call's share is paused: it keeps its blocks, and waits. When blocks are short,
the call with the most running sequences loses one, and the call with the fewest is admitted first.

Why every request ends. Call the first of a call's sequences that has work to do its leader.

1. Every active call can have a seat and a token. They are the oldest, so a call stays active until
   it ends.
2. Waiting leaders are admitted in turn. While one does not fit, nothing is admitted after it. The
   pool therefore drains, and alone every sequence fits.
3. A leader is preempted only when no other kind of sequence has blocks, and then the leader that
   started last goes first. So the one that started first runs in every step, and finishes.
"""

from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from minipaged.engine.queues import Call, Queues
from minipaged.memory.manager import BlockManager
from minipaged.memory.prefix_cache import CachedBlock
from minipaged.sequence import Chunk, Sequence, blocks_for


@dataclass
class Budget:
    tokens: int  # left to spend in this step


class Preemption(NamedTuple):
    """Why a sequence lost its blocks. Another policy may leave out the last two fields."""

    victim: Sequence
    needed_by: Sequence | None = None  # the one that found no room, which may be the victim
    num_freed: int | None = None  # its blocks that no other sequence held
    calls: list[list[Sequence]] | None = None  # who was running, in `choose_victim`'s order


def fair_order(queues: Queues) -> list[tuple[Sequence, Budget]]:
    """The sequences that get a seat, each with the budget that it draws on.

    The order is round-robin: every call's first sequence, then every call's second, and so on.
    """
    calls, seats, tokens = queues.active_calls(), queues.max_num_seqs, queues.token_budget
    if all(call.is_single for call in calls):  # the same result as below, but sooner
        budget, in_line = Budget(tokens), chain(queues.running, queues.waiting)
        return [(sequence, budget) for sequence in islice(in_line, len(calls))]

    seat_shares = equal_shares(seats, [call.seats_wanted for call in calls])
    seated = list(map(_first_in_line, calls, seat_shares))
    uncomputed = [sum(len(each) - each.num_computed for each in group) for group in seated]
    # Single-sequence calls combine their shares. Two prompts then finish one after the other,
    # rather than both as late as the second.
    combined, entries = Budget(0), []
    for call, group, share in zip(calls, seated, equal_shares(tokens, uncomputed), strict=True):
        budget = combined if call.is_single else Budget(0)
        budget.tokens += share
        for rank, sequence in enumerate(group):
            priority = rank, sequence in call.waiting, call.turn
            entries.append((priority, sequence, budget))
    return [(sequence, budget) for _, sequence, budget in sorted(entries)]


def pass_on_unused_shares(
    queues: Queues, blocks: BlockManager, chunks: dict[Sequence, Chunk]
) -> None:
    """A call uses less than its share if it is not admitted, or finds its prompt in the cache.

    What is left goes to paused sequences, round-robin, and then to prompts that were cut short.
    """
    calls = queues.active_calls()
    if all(call.is_single for call in calls):
        return  # they have drawn on one budget
    seats = queues.max_num_seqs - sum(sequence.seats for sequence in chunks)
    tokens = queues.token_budget - sum(map(len, chunks.values()))
    paused = [
        (each for each in call.running if each not in chunks and not each.is_held) for call in calls
    ]
    for sequence in filter(None, chain.from_iterable(zip_longest(*paused))):
        if seats <= 0 or tokens == 0 or not blocks.grow(sequence):
            break
        chunks[sequence] = Chunk(sequence, sequence.num_computed, sequence.num_computed + 1)
        seats, tokens = seats - sequence.seats, tokens - 1
    for chunk in chunks.values():
        more = min(tokens, len(chunk.sequence) - chunk.end)
        chunk.end += more
        tokens -= more


def equal_shares(total: int, demands: list[int]) -> list[int]:
    """Max-min fair: what a small demand leaves of its share is divided among the larger ones."""
    shares = [0] * len(demands)
    for served, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], total // (len(demands) - served))
        total -= shares[index]
    return shares


def choose_victim(
    queues: Queues, scheduled: Container[Sequence], to_admit: Sequence | None
) -> Sequence | None:
    """From the call with the most running sequences, and never one that is in this step.

    To admit a sequence, that call must be left with at least as many as the admitted one's.
    """
    fewest = 2 + len(queues.by_call[to_admit.call_id].running) if to_admit else 1
    calls = _largest_first(queues, fewest)
    return next((victim for victim in map(_last_in_line, calls) if victim not in scheduled), None)


def describe_preemption(
    queues: Queues, blocks: BlockManager, victim: Sequence, needed_by: Sequence | None
) -> Preemption:
    """Call before the victim loses its blocks."""
    num_freed = sum(blocks.pool.reference_count(block) == 1 for block in victim.block_table)
    calls = [list(call.running) for call in _largest_first(queues, 1)]
    return Preemption(victim, needed_by, num_freed, calls)


def can_make_room(
    queues: Queues,
    blocks: BlockManager,
    scheduled: Collection[Sequence],
    to_admit: Sequence,
    hits: list[CachedBlock],
) -> bool:
    """Whether it would fit if every possible victim went. If not, preempting only wastes work."""
    if choose_victim(queues, scheduled, to_admit) is None:
        return False
    spared = 1 + len(queues.by_call[to_admit.call_id].running)  # in each call
    oldest = (islice(_leader_first(call), spared) for call in queues.active_calls() if call.running)
    kept = {block for sequence in chain(scheduled, *oldest) for block in sequence.block_table}
    kept -= {hit.block for hit in hits}  # it would share those
    return len(kept) + blocks_for(len(to_admit), blocks.block_size) <= blocks.pool.num_blocks


def _largest_first(queues: Queues, fewest_running: int) -> list[Call]:
    calls = [call for call in queues.active_calls() if len(call.running) >= fewest_running]
    return sorted(calls, key=lambda call: (len(call.running), call.turn), reverse=True)


def _first_in_line(call: Call, seats: int) -> list[Sequence]:
    seated = []
    for sequence in chain(call.running, call.waiting):
        if seats <= 0:
            break
        if not sequence.is_held:
            seated.append(sequence)
            seats -= sequence.seats
    return seated


def _running_leader(call: Call) -> Sequence:
    """If all its running sequences are held beams, the oldest of those."""
    return next((each for each in call.running if not each.is_held), next(iter(call.running)))


def _leader_first(call: Call) -> Iterator[Sequence]:
    leader = _running_leader(call)
    return chain([leader], (sequence for sequence in call.running if sequence is not leader))


def _last_in_line(call: Call) -> Sequence:
    """Its youngest running sequence. But held beams go before the leader, however young that is."""
    leader = _running_leader(call)
    return next((sequence for sequence in reversed(call.running) if sequence is not leader), leader)
