"""The loop at the centre. A step is schedule, execute, commit."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch

from minipaged import checks
from minipaged.engine.events import Stepped
from minipaged.engine.executor import StepResult, execute
from minipaged.engine.fair_scheduler import FairScheduler
from minipaged.engine.fork_guard import refuse_if_forked
from minipaged.engine.interrupts import defer_interrupts
from minipaged.engine.request import BaseRequest, Branch
from minipaged.engine.scheduler import Scheduler
from minipaged.engine.stats import collect_stats
from minipaged.engine.validator import Prompt, Validator
from minipaged.memory.manager import Move
from minipaged.outputs import EngineStats, RequestOutput
from minipaged.runner import Runner
from minipaged.sampling.params import SamplingParams
from minipaged.sequence import Chunk, Sequence


class Engine:
    """For one thread at a time. `api/shared_engine.py` lets many callers share it."""

    def __init__(self, validator: Validator, scheduler: Scheduler, runner: Runner) -> None:
        self.validator = validator
        self.scheduler = scheduler
        self.runner = runner
        self.listeners: list[Callable[[Stepped], None]] = []
        self.requests: dict[str, BaseRequest] = {}
        self.branches: dict[Sequence, Branch] = {}
        self.executing: list[Chunk] = []  # after a failure, these are the chunks that it hit
        self._advanced: dict[str, BaseRequest] = {}  # since outputs were last handed out
        self._aborts: list[str] = []
        self._newest_call: Hashable = None
        self._moves: list[Move] = []  # of this step, for the listeners
        self._started = 0.0  # likewise
        self._is_busy = self._is_closed = False

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> None:
        """Queue a request as a call of its own, or raise ValueError and queue nothing."""
        self.enqueue(self.validator.make_request(request_id, prompt, params))

    def enqueue(self, request: BaseRequest, call_id: Hashable = None) -> None:
        """Requests with one `call_id` are one call to the scheduler. By default, each is a call."""
        if self._is_closed:
            raise ValueError("This LLM is closed. Make a new one.")
        if request.request_id in self.requests:
            raise ValueError(f"Request id {request.request_id!r} is in use. Choose another.")
        call_id = object() if call_id is None else call_id
        with self._busy():
            is_second_call = bool(self.requests) and call_id != self._newest_call
            if is_second_call and type(self.scheduler) is Scheduler:  # a learner's is not replaced
                self.scheduler = FairScheduler(self.scheduler)
            first = request.branches[0]
            first.sequence.call_id = self._newest_call = call_id
            self.requests[request.request_id] = request
            self.branches[first.sequence] = first
            self.scheduler.add(first.sequence)

    def has_unfinished_requests(self) -> bool:
        return bool(self.requests or self._advanced)

    def step(self) -> list[RequestOutput]:
        """Run one forward pass. Returns the whole output so far of each request that advanced."""
        refuse_if_forked()
        with self._busy(), torch.no_grad():
            if chunks := self._schedule():
                result = self._execute(chunks)
                self._commit(chunks, result)
        outputs = [request.output() for request in list(self._advanced.values())]
        self._advanced.clear()
        return outputs

    def _schedule(self) -> list[Chunk]:
        self.executing, self._started = [], time.monotonic()
        chunks = self.scheduler.schedule()
        self.scheduler.blocks.prepare(chunks)
        self._moves = self.scheduler.blocks.take_moves()
        if self._moves:  # copy-on-write, or swap
            self.runner.mover.move(self._moves)
        self.executing = chunks
        return chunks

    def _execute(self, chunks: list[Chunk]) -> StepResult:
        return execute(chunks, self.branches, self.runner, self.scheduler.max_num_seqs)

    def _commit(self, chunks: list[Chunk], result: StepResult) -> None:
        self.executing = []
        for branch, entries in result.prompt_logprobs.items():
            branch.commit_prompt_logprobs(entries)
        for branch, samples in result.samples.items():
            branch.commit(samples)
        for chunk in chunks:
            self.scheduler.mark_computed(chunk.sequence, chunk.end_without_rejected())

        requests = dict.fromkeys(branch.request for branch in result.samples)
        forks, sampled = self._fork(requests), result.samples.keys()
        try:
            for listener in self.listeners:
                listener(Stepped(chunks, self.branches, sampled, self._moves, forks, self._started))
        finally:
            for request in requests:
                if request.finished or not request.final_only:
                    self._advanced[request.request_id] = request
                if request.just_finished:
                    self._free_finished(request)

    def _fork(self, requests: Iterable[BaseRequest]) -> dict[Branch, list[Branch]]:
        """Samples split off, and beams are selected. Returns each parent's children."""
        forks: dict[Branch, list[Branch]] = {}
        for request in requests:
            forks |= request.after_step()
        sequences = {}
        for parent, children in forks.items():
            sequences[parent.sequence] = [child.sequence for child in children]
            self.branches |= {child.sequence: child for child in children}
        if sequences:
            self.scheduler.fork(sequences)
        return forks

    def _free_finished(self, request: BaseRequest) -> None:
        for branch in request.just_finished:
            if branch.sequence in self.branches:  # unless it was never forked
                self._remove(branch.sequence)
        request.just_finished.clear()
        if request.finished:
            del self.requests[request.request_id]

    def _remove(self, sequence: Sequence) -> None:
        del self.branches[sequence]
        self.scheduler.remove(sequence)

    @defer_interrupts()
    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests and free their blocks. Unknown and finished ids are ignored."""
        if not isinstance(request_ids, Iterable):
            checks.reject("request_ids", "a string or a list of strings", request_ids)
        self._aborts += [request_ids] if isinstance(request_ids, str) else request_ids
        if not self._is_busy:
            self._carry_out_aborts()

    def _carry_out_aborts(self) -> None:
        self._is_busy = True
        try:
            while self._aborts:
                request_id = self._aborts.pop()
                self._advanced.pop(request_id, None)
                if request := self.requests.get(request_id):
                    request.finish_all("abort")
                    self._free_finished(request)
        finally:
            self._is_busy = False

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Ctrl-C and aborts wait for the end. A listener, or the garbage collector, may abort."""
        with defer_interrupts():
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield
            finally:
                self._is_busy = was_busy
                if not was_busy and self._aborts:
                    self._carry_out_aborts()

    @defer_interrupts()
    def reset_prefix_cache(self) -> None:
        self.scheduler.blocks.reset_prefix_cache()

    def limit_prefix_cache(self, num_tokens: int) -> None:
        """Keep about so many tokens of finished requests, rather than fill the pool with them."""
        self.scheduler.blocks.limit_prefix_cache(num_tokens)

    def stats(self) -> EngineStats:
        return collect_stats(self.scheduler, self.runner)

    @defer_interrupts()
    def close(self) -> None:
        self.abort_request(list(self.requests))
        self.runner.close()
        self._is_closed = True
