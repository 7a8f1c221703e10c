"""The loop at the centre: schedule, run, sample, update."""

from collections.abc import Iterable

import torch

from minipaged import checks
from minipaged.interrupts import uninterrupted
from minipaged.outputs import EngineStats, RequestOutput
from minipaged.request import Choice, Request
from minipaged.runner import Runner
from minipaged.sampling.logprobs import score_prompt
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.sampler import Sample, sample
from minipaged.scheduler import Scheduler
from minipaged.sequence import Chunk, Sequence
from minipaged.validator import Prompt, Validator
from minipaged_kernels import Array


class Engine:
    def __init__(self, validator: Validator, scheduler: Scheduler, runner: Runner) -> None:
        self.validator = validator
        self.scheduler = scheduler
        self.runner = runner
        self._requests: dict[str, Request] = {}
        self._choices: dict[Sequence, Choice] = {}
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
        if not isinstance(request.request_id, str):
            checks.reject("request_id", "a string", request.request_id)
        if request.request_id in self._requests:
            raise ValueError(f"Request id {request.request_id!r} is in use. Choose another.")
        self._requests[request.request_id] = request
        for choice in request.choices:
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)

    @torch.no_grad()
    def step(self) -> list[RequestOutput]:
        """Run one forward pass. Returns the whole output so far of each request that advanced.

        Nothing counts as computed until the update, so an interrupted step is simply done again.
        """
        with uninterrupted():
            chunks = self.scheduler.schedule()
        if not chunks:
            return []
        hidden = self.runner.run(chunks)
        samples = self._sample(chunks, hidden)
        with uninterrupted():
            return self._update(chunks, samples)

    def _sample(self, chunks: list[Chunk], hidden: Array) -> dict[Choice, Sample | Exception]:
        choices, rows = [], []
        end = 0
        for chunk in chunks:
            choice = self._choices[chunk.sequence]
            start, end = end, end + len(chunk)
            if chunk.sequence.wants_logits_from is not None:
                entries = score_prompt(choice.request, chunk, hidden[start:end], self.runner.logits)
                with uninterrupted():
                    choice.add_prompt_logprobs(entries)
            if chunk.end == len(chunk.sequence):  # part of a prompt predicts nothing new
                choices.append(choice)
                rows.append(end - 1)
        if not choices:
            return {}
        return sample(choices, self.runner.logits(hidden[rows]), self.runner.backend)

    def _update(
        self, chunks: list[Chunk], samples: dict[Choice, Sample | Exception]
    ) -> list[RequestOutput]:
        for chunk in chunks:
            self.scheduler.mark_computed(chunk)
        for choice, result in samples.items():
            try:
                if isinstance(result, Exception):
                    raise result
                choice.append(result.token_id, result.logprobs)
            except Exception as error:  # from the sampler, or from the user's tokenizer
                choice.fail(error)
            if choice.finish_reason:
                self._retire(choice)
        advanced = dict.fromkeys(choice.request for choice in samples)
        return [request.output() for request in advanced]

    @uninterrupted()
    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests and free their blocks. Unknown and finished ids are ignored."""
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if request := self._requests.get(request_id):
                for choice in request.choices:
                    if not choice.finish_reason:
                        choice.finish("abort")
                        self._retire(choice)

    def _retire(self, choice: Choice) -> None:
        self.scheduler.remove(choice.sequence)
        del self._choices[choice.sequence]
        if choice.request.finished:
            del self._requests[choice.request.request_id]

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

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
