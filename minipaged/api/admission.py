"""Admission control: whether a new call can run, must wait, or is refused."""

from minipaged.engine.request import BaseRequest
from minipaged.engine.scheduler import Scheduler
from minipaged.sequence import Sequence


class QueueFullError(RuntimeError):
    """There is no room to run a request, and none to keep it waiting."""


class AdmissionControl:
    """What the scheduler has left, measured between steps and counted down until the next.

    So a new call is accepted or refused at once, however long the step in progress takes. Every
    answer counts: a request with n samples takes n seats, or n places in the queue.
    """

    def __init__(self, scheduler: Scheduler, max_queued: int | None) -> None:
        self.max_queued = max_queued
        self.blocks_needed = scheduler.blocks.layout.blocks_needed
        self.free_blocks = scheduler.blocks.pool.num_free
        self.free_seats = self.queued = 0
        if max_queued is not None:
            taken = min(scheduler.max_num_seqs, sum(each.seats for each in scheduler.running))
            self.free_seats = scheduler.max_num_seqs - taken
            for sequence in scheduler.waiting:  # those with room wait only for the next step
                if not self._can_run(sequence):
                    break
                self._place(sequence)
            self.queued = scheduler.seats_wanted - (scheduler.max_num_seqs - self.free_seats)

    def admit(self, requests: list[BaseRequest]) -> None:
        """All or none. The first decides, or a call larger than the queue could never enter."""
        sequences = [request.branches[0].sequence for request in requests]
        is_full = self.max_queued is not None and self.queued >= self.max_queued
        if is_full and not self._can_run(sequences[0]):
            raise QueueFullError(f"The server is full, with {self.queued} waiting. Try again soon.")
        for sequence in sequences:
            self._place(sequence)

    def _can_run(self, sequence: Sequence) -> bool:
        has_blocks = self.blocks_needed(len(sequence)) <= self.free_blocks
        return not self.queued and self.free_seats > 0 and has_blocks

    def _place(self, sequence: Sequence) -> None:
        seated = min(sequence.seats, self.free_seats) if self._can_run(sequence) else 0
        self.free_seats -= seated
        self.free_blocks -= self.blocks_needed(len(sequence)) if seated else 0
        self.queued += sequence.seats - seated
