"""The loop at the centre. A step is schedule, execute, commit."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch

from minipaged import checks
from minipaged.engine.events import Stepped
from minipaged.engine.executor import StepResult, execute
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
from minipaged.speculation.draft import Draft
from minipaged.speculation.speculator import Speculator


class Engine:
    """For one thread at a time. `api/shared_engine.py` lets many callers share it."""

    def __init__(
        self, validator: Validator, scheduler: Scheduler, runner: Runner, speculator: Speculator
    ) -> None:
        self.validator = validator
        self.scheduler = scheduler
        self.runner = runner
        self.speculator = speculator  # it makes no drafts unless speculation is on
        self.listeners: list[Callable[[Stepped], None]] = []
        self.requests: dict[str, BaseRequest] = {}
        self.branches: dict[Sequence, Branch] = {}
        self.advanced: dict[str, BaseRequest] = {}  # since outputs were last handed out
        self.executing: list[Chunk] = []  # after a failure, these are the chunks that it hit
        self._aborts: list[str] = []
        self._step_start = 0.0
        self._is_busy = self._is_closed = False

    def step(self) -> list[RequestOutput]:
        """Run one forward pass. Returns the whole output so far of each request that advanced."""
        self.run_step()
        outputs = [request.output() for request in list(self.advanced.values())]
        self.advanced.clear()
        return outputs

    def run_step(self) -> None:
        refuse_if_forked()
        with self._busy(), torch.no_grad():
            self.executing, self._step_start = [], time.monotonic()
            chunks = self.scheduler.schedule()
            moves = self.scheduler.blocks.take_moves()
            self.runner.mover.move(moves)
            if chunks:
                self.executing = chunks
                with self.speculator.drafting(chunks, self.branches) as drafts:
                    self._commit(chunks, moves, self._execute(chunks, drafts))

    def _execute(self, chunks: list[Chunk], drafts: dict[Sequence, Draft]) -> StepResult:
        with defer_interrupts(unless_repeated=True):  # a user's logits processor may never return
            result = execute(
                chunks, self.branches, self.runner, self.scheduler.max_num_seqs, drafts
            )
        self.executing = []
        return result

    def _commit(self, chunks: list[Chunk], moves: list[Move], result: StepResult) -> None:
        for branch, entries in result.prompt_logprobs.items():
            branch.commit_prompt_logprobs(entries)
        advanced: dict[str, BaseRequest] = {}
        for branch, samples in result.samples.items():
            branch.commit(samples)
            advanced[branch.request.request_id] = branch.request
        self.advanced |= advanced
        for chunk in chunks:
            # A sequence's newest token has no K/V yet, except in a beam that is waiting to get one.
            known = len(chunk.sequence.token_ids)
            self.scheduler.mark_computed(chunk, known if chunk.sequence.is_held else known - 1)

        forks = self._fork(advanced.values())
        sampled, preempted = result.samples.keys(), self.scheduler.preempted
        event = Stepped(chunks, self.branches, sampled, moves, forks, preempted, self._step_start)
        try:
            for listener in self.listeners:
                listener(event)
        finally:
            for request in advanced.values():
                if request.just_finished:
                    self._free_finished(request)

    def _fork(self, requests: Iterable[BaseRequest]) -> dict[Branch, list[Branch]]:
        """Samples split off, and beams are selected. Returns each parent's children."""
        forks: dict[Branch, list[Branch]] = {}
        for request in requests:
            if new := request.after_step():
                self.branches |= {child.sequence: child for each in new.values() for child in each}
                self.scheduler.fork({p.sequence: [c.sequence for c in new[p]] for p in new})
                forks |= new
        return forks

    def _free_finished(self, request: BaseRequest) -> None:
        for branch in request.just_finished:
            if self.branches.pop(branch.sequence, None):  # unless it was never forked
                self.scheduler.remove(branch.sequence)
                self.speculator.forget(branch.sequence)
        request.just_finished.clear()
        if request.finished:
            del self.requests[request.request_id]

    def add_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None = None
    ) -> None:
        """Queue a request, or raise ValueError and queue nothing."""
        self.enqueue(self.validator.make_request(request_id, prompt, params))

    @defer_interrupts()
    def enqueue(self, request: BaseRequest, call_id: Hashable = None) -> None:
        """Requests with one `call_id` are one call to the scheduler. By default, each is a call."""
        if self._is_closed:
            raise ValueError("This LLM is closed. Make a new one.")
        if request.request_id in self.requests:
            raise ValueError(f"Request id {request.request_id!r} is in use. Choose another.")
        self.requests[request.request_id] = request
        first = request.branches[0]
        first.sequence.call_id = object() if call_id is None else call_id
        self.branches[first.sequence] = first
        self.scheduler.add(first.sequence)

    @defer_interrupts()
    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests and free their blocks. Unknown and finished ids are ignored."""
        if not isinstance(request_ids, Iterable):
            checks.reject("request_ids", "a string or a list of strings", request_ids)
        self._aborts += [request_ids] if isinstance(request_ids, str) else request_ids
        if not self._is_busy:
            with self._busy():
                pass  # the aborts are carried out as this block ends

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Ctrl-C and aborts wait for the end. A listener, or the garbage collector, may abort."""
        with defer_interrupts():
            self._is_busy = True
            try:
                yield
            finally:
                try:
                    while self._aborts:
                        self._abort(self._aborts.pop())
                finally:
                    self._is_busy = False

    def _abort(self, request_id: str) -> None:
        self.advanced.pop(request_id, None)
        if request := self.requests.get(request_id):
            request.finish_all("abort")
            self._free_finished(request)

    def has_unfinished_requests(self) -> bool:
        return bool(self.requests or self.advanced)

    @defer_interrupts()
    def reset_prefix_cache(self) -> None:
        self.scheduler.blocks.reset_prefix_cache()
        self.speculator.reset_prefix_cache()

    def stats(self) -> EngineStats:
        return collect_stats(self.scheduler, self.runner, self.speculator)

    @defer_interrupts()
    def close(self) -> None:
        self.abort_request(list(self.requests))
        self.runner.close()
        self.speculator.close()
        self._is_closed = True
