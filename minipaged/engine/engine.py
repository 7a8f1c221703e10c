"""The loop at the centre: schedule, run, sample, update."""

from collections.abc import Callable, Iterable

import torch

from minipaged import checks
from minipaged.engine.events import Stepped
from minipaged.engine.interrupts import uninterrupted
from minipaged.engine.request import Choice, Request, Sample
from minipaged.engine.scheduler import Scheduler
from minipaged.engine.validator import Prompt, Validator
from minipaged.memory.manager import Move
from minipaged.outputs import EngineStats, RequestOutput
from minipaged.runner import Runner
from minipaged.sampling.logprobs import score_prompt
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.sampler import sample
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels import Array


class Engine:
    def __init__(self, validator: Validator, scheduler: Scheduler, runner: Runner) -> None:
        self.validator = validator
        self.scheduler = scheduler
        self.runner = runner
        self.listeners: list[Callable[[Stepped], None]] = []
        self._requests: dict[str, Request] = {}
        self.choices: dict[Sequence, Choice] = {}
        self._advanced: dict[str, Request] = {}  # since outputs were last handed out
        self._aborts: list[str] = []
        self._stepping = False
        self._closed = False

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> None:
        """Queue a request, or raise ValueError and queue nothing."""
        self.enqueue(self.validator.make_request(request_id, prompt, params))

    @uninterrupted()
    def enqueue(self, request: Request) -> None:
        if self._closed:
            raise ValueError("This LLM is closed. Make a new one.")
        if request.request_id in self._requests:
            raise ValueError(f"Request id {request.request_id!r} is in use. Choose another.")
        self._requests[request.request_id] = request
        first = request.choices[0]
        self.choices[first.sequence] = first
        self.scheduler.add(first.sequence)

    @torch.no_grad()
    def step(self) -> list[RequestOutput]:
        """Run one forward pass. Returns the whole output so far of each request that advanced.

        Nothing counts as computed until the update, so a step cut short is simply done again.
        """
        try:
            self._stepping = True
            with uninterrupted():
                chunks = self.scheduler.schedule()
                moves = self.scheduler.blocks.take_moves()
                self.runner.mover.move(moves)
            if chunks:
                hidden = self.runner.run(chunks)
                samples = self._sample(chunks, hidden)
                self._update(chunks, moves, samples)
        finally:
            self._stepping = False
            self._carry_out_aborts()
        outputs = [request.output() for request in self._advanced.values()]
        self._advanced.clear()
        return outputs

    def _sample(self, chunks: list[Chunk], hidden: Array) -> dict[Choice, Sample]:
        choices: list[Choice] = []
        rows: list[int] = []
        end = 0
        for chunk in chunks:
            choice = self.choices[chunk.sequence]
            start, end = end, end + len(chunk)
            if chunk.sequence.wants_logits_from is not None:
                score_prompt(choice, chunk, hidden[start:end], self.runner)
            if chunk.end == len(chunk.sequence):  # only the last known token predicts a new one
                takers = [choice, *choice.request.unforked]  # one prompt, n first tokens
                choices += takers
                rows += [end - 1] * len(takers)
        samples: dict[Choice, Sample] = {}
        for first in range(0, len(rows), self.scheduler.max_num_seqs):  # logits are large
            part = slice(first, first + self.scheduler.max_num_seqs)
            logits = self.runner.logits(hidden, rows[part])
            samples |= sample(choices[part], logits, self.runner.backend)
        return samples

    @uninterrupted()
    def _update(
        self, chunks: list[Chunk], moves: list[Move], samples: dict[Choice, Sample]
    ) -> None:
        for chunk in chunks:
            self.scheduler.mark_computed(chunk)
        for choice, drawn in samples.items():
            choice.advance(drawn)
        advanced = {choice.request.request_id: choice.request for choice in samples}
        self._advanced |= advanced
        forks: dict[Choice, list[Choice]] = {}
        for request in advanced.values():
            forks |= request.branch()  # samples split off, and beams are selected
        for parent, children in forks.items():
            self.choices |= {child.sequence: child for child in children}
            self.scheduler.fork(parent.sequence, [child.sequence for child in children])
        for listener in self.listeners:
            listener(Stepped(chunks, self.choices, samples.keys(), moves, forks))
        for request in advanced.values():
            self._retire_finished(request)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests and free their blocks. Unknown and finished ids are ignored."""
        if not isinstance(request_ids, Iterable):
            checks.reject("request_ids", "a string or a list of strings", request_ids)
        self._aborts += [request_ids] if isinstance(request_ids, str) else request_ids
        # The garbage collector can close an abandoned stream in the middle of a step.
        if not self._stepping:
            self._carry_out_aborts()

    def _carry_out_aborts(self) -> None:
        while self._aborts:
            with uninterrupted():
                request_id = self._aborts.pop()
                self._advanced.pop(request_id, None)
                if request := self._requests.get(request_id):
                    for choice in request.choices:
                        choice.finish_reason = choice.finish_reason or "abort"
                    self._retire_finished(request)

    def _retire_finished(self, request: Request) -> None:
        for choice in request.choices:
            if choice.finish_reason and self.choices.pop(choice.sequence, None):
                self.scheduler.remove(choice.sequence)
        if request.finished:
            del self._requests[request.request_id]

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests or self._advanced)

    @uninterrupted()
    def reset_prefix_cache(self) -> None:
        self.scheduler.blocks.reset_prefix_cache()

    def stats(self) -> EngineStats:
        scheduler, blocks = self.scheduler, self.scheduler.blocks
        return EngineStats(
            num_blocks=blocks.pool.num_blocks,
            block_size=blocks.block_size,
            bytes_per_block=self.runner.bytes_per_block,
            used_blocks=blocks.pool.num_used,
            peak_used_blocks=blocks.pool.peak_used,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            preemptions=scheduler.preemptions,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            swaps=blocks.swaps,
            copies=blocks.copies,
        )

    def close(self) -> None:
        self.abort_request(list(self._requests))
        self.runner.close()
        self._closed = True
