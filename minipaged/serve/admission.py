"""Whether a newcomer can run, must wait, or is turned away."""

from minipaged.scheduler import Scheduler


class QueueFullError(RuntimeError):
    """There is no room to run a request, and none to keep it waiting."""


class Room:
    """What the scheduler has left, measured between steps and counted down until the next.

    So a newcomer gets its yes or no at once, however long the step in progress takes.
    """

    def __init__(self, scheduler: Scheduler, max_queued: int | None) -> None:
        self.max_queued = max_queued
        self.block_size = scheduler.blocks.block_size
        self.seats = scheduler.max_num_seqs - len(scheduler.running)
        self.blocks = scheduler.blocks.pool.num_free
        self.queued = len(scheduler.waiting)
        for sequence in scheduler.waiting:  # those with room wait only for the next step
            if not self._take(len(sequence)):
                break
            self.queued -= 1

    def require_a_place(self, prompt_length: int = 1) -> None:
        can_run = not self.queued and self._fits(prompt_length)
        if not can_run and self.max_queued is not None and self.queued >= self.max_queued:
            raise QueueFullError(f"The server is full, with {self.queued} waiting. Try again soon.")

    def admit(self, prompt_lengths: list[int]) -> None:
        """All or none. The first decides, or a call with more than the queue holds never could."""
        self.require_a_place(prompt_lengths[0])
        for length in prompt_lengths:
            if self.queued or not self._take(length):
                self.queued += 1

    def _fits(self, length: int) -> bool:
        return self.seats > 0 and length <= self.blocks * self.block_size

    def _take(self, length: int) -> bool:
        if not self._fits(length):
            return False
        self.seats -= 1
        self.blocks -= -(-length // self.block_size)
        return True
