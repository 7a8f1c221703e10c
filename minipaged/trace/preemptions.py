"""Why a sequence was preempted, noted just before it loses its blocks."""

from typing import NamedTuple

from minipaged.engine.fair_scheduler import FairScheduler
from minipaged.engine.fairness import largest_first
from minipaged.engine.scheduler import Scheduler
from minipaged.memory.layout import held_blocks
from minipaged.sequence import Sequence

YOUNGEST = "it is the youngest running sequence"


class Preemption(NamedTuple):
    victim: Sequence
    needed_by: Sequence | None  # the one that found no room, which may be the victim
    rule: str | None  # that chose the victim. None if the policy is not one of the engine's own
    num_freed: int  # its blocks that no other sequence held


def note_preemption(
    scheduler: Scheduler, victim: Sequence, needed_by: Sequence | None
) -> Preemption:
    rule = None
    if isinstance(scheduler, FairScheduler):
        rule = _fair_rule(scheduler, victim) if scheduler.is_contested() else YOUNGEST
    elif type(scheduler) is Scheduler:
        rule = YOUNGEST
    pool = scheduler.blocks.pool
    num_freed = sum(pool.reference_count(block) == 1 for block in held_blocks(victim))
    return Preemption(victim, needed_by, rule, num_freed)


def _fair_rule(scheduler: FairScheduler, victim: Sequence) -> str:
    """The part of `fairness.choose_victim` that applied."""
    calls, call = largest_first(scheduler.active_calls()), scheduler.by_call[victim.call_id]
    size = len(call.running)
    # Otherwise the youngest was spared, as the only beam of its call that has work to do.
    rule = YOUNGEST if victim is next(reversed(call.running)) else "it is the youngest held beam"
    if call is not calls[0]:
        return f"{rule} of the largest call whose youngest is not already in this step"
    if len(calls) == 1:
        return rule
    if size == 1:  # so is every call
        is_youngest = victim is next(reversed(scheduler.running))
        return rule if is_youngest else "every call has one running, and its call started last"
    if size == len(calls[1].running):
        return f"{rule} of the last to start of the calls with the most running ({size})"
    return f"{rule} of the call with the most sequences running ({size})"
