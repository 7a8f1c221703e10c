"""Whether a newcomer can run, must wait, or is turned away."""

from minipaged.engine.engine import Engine
from minipaged.engine.request import Request


class QueueFullError(RuntimeError):
    """There is no room to run a request, and none to keep it waiting."""


class AdmissionControl:
    """What the scheduler has left, measured between steps and counted down until the next.

    So a newcomer gets its yes or no at once, however long the step in progress takes. Every
    answer counts: a request with n samples takes n seats, or n places in the queue.
    """

    def __init__(self, engine: Engine, max_queued: int | None) -> None:
        scheduler = engine.scheduler
        self.max_queued = max_queued
        self.block_size = scheduler.blocks.block_size
        self.seats = scheduler.max_num_seqs - len(scheduler.running)
        self.blocks = scheduler.blocks.pool.num_free
        self.queued = 0
        if max_queued is not None:
            for sequence in scheduler.waiting:  # those with room wait only for the next step
                self._place(len(sequence), 1 + len(engine.choices[sequence].request.unforked))

    def admit(self, requests: list[Request]) -> None:
        """All or none. The first decides, or a call larger than the queue could never enter."""
        is_full = self.max_queued is not None and self.queued >= self.max_queued
        if is_full and not self._can_run(len(requests[0].prompt_token_ids)):
            raise QueueFullError(f"The server is full, with {self.queued} waiting. Try again soon.")
        for request in requests:
            self._place(len(request.prompt_token_ids), request.params.n)

    def _can_run(self, length: int) -> bool:
        return not self.queued and self.seats > 0 and length <= self.blocks * self.block_size

    def _place(self, length: int, answers: int) -> None:
        seated = min(answers, self.seats) if self._can_run(length) else 0
        self.seats -= seated
        self.blocks -= -(-length // self.block_size) if seated else 0
        self.queued += answers - seated
