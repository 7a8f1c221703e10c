"""The loop at the centre: schedule, run, sample, update."""

from collections.abc import Callable, Iterable

import torch

from minipaged import checks
from minipaged.events import Stepped
from minipaged.interrupts import uninterrupted
from minipaged.outputs import EngineStats, RequestOutput
from minipaged.request import Choice, Request, Sample
from minipaged.runner import Runner
from minipaged.sampling.logprobs import score_prompt
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.sampler import sample
from minipaged.scheduler import Scheduler
from minipaged.sequence import Chunk, Sequence
from minipaged.validator import Prompt, Validator
from minipaged_kernels import Array


class Engine:
    def __init__(self, validator: Validator, scheduler: Scheduler, runner: Runner) -> None:
        self.validator = validator
        self.scheduler = scheduler
        self.runner = runner
        self.listeners: list[Callable[[Stepped], None]] = []
        self._requests: dict[str, Request] = {}
        self._choices: dict[Sequence, Choice] = {}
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
        for choice in request.choices:
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)

    @torch.no_grad()
    def step(self) -> list[RequestOutput]:
        """Run one forward pass. Returns the whole output so far of each request that advanced.

        Nothing counts as computed until the update, so a step cut short is simply done again.
        """
        try:
            self._stepping = True
            with uninterrupted():
                chunks = self.scheduler.schedule()
            if chunks:
                hidden = self.runner.run(chunks)
                samples = self._sample(chunks, hidden)
                self._update(chunks, samples)
        finally:
            self._stepping = False
            self._carry_out_aborts()
        outputs = [request.output() for request in self._advanced.values()]
        self._advanced.clear()
        return outputs

    def _sample(self, chunks: list[Chunk], hidden: Array) -> dict[Choice, Sample]:
        choices, rows = [], []
        end = 0
        for chunk in chunks:
            choice = self._choices[chunk.sequence]
            start, end = end, end + len(chunk)
            if chunk.sequence.wants_logits_from is not None:
                score_prompt(choice, chunk, hidden[start:end], self.runner)
            if chunk.end == len(chunk.sequence):  # part of a prompt predicts nothing new
                choices.append(choice)
                rows.append(end - 1)
        if not choices:
            return {}
        return sample(choices, self.runner.logits(hidden, rows), self.runner.backend)

    @uninterrupted()
    def _update(self, chunks: list[Chunk], samples: dict[Choice, Sample]) -> None:
        for chunk in chunks:
            self.scheduler.mark_computed(chunk)
        for choice, drawn in samples.items():
            choice.advance(drawn)
            self._advanced[choice.request.request_id] = choice.request
        for listener in self.listeners:
            listener(Stepped(chunks, self._choices))
        for choice in samples:
            if choice.finish_reason:
                self._retire(choice)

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
                request = self._requests.get(request_id)
                for choice in request.choices if request else ():
                    if not choice.finish_reason:
                        choice.finish_reason = "abort"
                        self._retire(choice)

    def _retire(self, choice: Choice) -> None:
        self.scheduler.remove(choice.sequence)
        del self._choices[choice.sequence]
        if choice.request.finished:
            del self._requests[choice.request.request_id]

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
        )

    def close(self) -> None:
        self.abort_request(list(self._requests))
        self.runner.close()
        self._closed = True
