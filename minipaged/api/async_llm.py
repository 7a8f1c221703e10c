"""The engine for an asyncio program."""

import asyncio
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from minipaged import checks
from minipaged.api.assembly import build_engine
from minipaged.api.async_call import AsyncCall
from minipaged.api.engine_thread import EngineThread
from minipaged.config import DEFAULT_MODEL, EngineConfig
from minipaged.engine.choices import Request
from minipaged.engine.fork_guard import refuse_if_forked
from minipaged.engine.validator import Prompt
from minipaged.outputs import EngineStats, RequestOutput
from minipaged.sampling.params import SamplingParams


class AsyncLLM:
    """Takes the options of `LLM`. Steps run on a thread of their own, never on the event loop."""

    def __init__(
        self, model: Any = DEFAULT_MODEL, *, max_num_queued_reqs: int | None = None, **options: Any
    ) -> None:
        config = EngineConfig(**options)
        checks.integer("max_num_queued_reqs", max_num_queued_reqs or 0, 0)
        self._thread = EngineThread(lambda: build_engine(model, config), max_num_queued_reqs)
        self.shared = self._thread.shared
        self.validator = self.shared.engine.validator
        self._live: dict[str, AsyncCall] = {}
        self._tokenising: dict[object, str] = {}  # the ids of calls that are not yet queued
        weakref.finalize(self, self._thread.close)  # also at exit, so that no step is cut short

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the whole output so far as it grows. Cancelling or closing aborts the request."""
        refuse_if_forked()
        request_id = uuid.uuid4().hex if request_id is None else request_id
        # Tokenising a long prompt would stall the loop, so even that is done elsewhere.
        make, key = self.validator.make_request, object()
        self._tokenising[key] = request_id
        try:
            request = await asyncio.to_thread(make, request_id, prompt, sampling_params)
        finally:
            was_aborted = self._tokenising.pop(key, None) is None
        with self.subscribe([request]) as outputs, self._aborting_with_the_task(outputs):
            if was_aborted:
                self.shared.abort(outputs)
            async for output in outputs:
                yield output

    async def abort(self, request_id: str) -> None:
        """Its `generate` ends with finish_reason "abort". An unknown id is ignored."""
        self._tokenising = {k: name for k, name in self._tokenising.items() if name != request_id}
        if call := self._live.get(request_id):
            self.shared.abort(call)
            await asyncio.wrap_future(self.shared.between_steps(lambda: None))  # until it is done

    @contextmanager
    def subscribe(self, requests: list[Request]) -> Iterator[AsyncCall]:
        """Queue all of these or none. However the block ends, they hold nothing afterwards."""
        call = AsyncCall(requests)
        if in_use := call.requests.keys() & self._live:
            raise ValueError(f"Request id {in_use.pop()!r} is in use. Choose another.")
        self.shared.submit(call)
        self._live |= dict.fromkeys(call.requests, call)
        try:
            yield call
        finally:
            self.shared.abort(call)
            for request_id in call.requests:
                del self._live[request_id]

    @contextmanager
    def _aborting_with_the_task(self, call: AsyncCall) -> Iterator[None]:
        """A task cancelled between two outputs raises outside our generator, and may keep it."""

        def abort_if_cancelled(task: asyncio.Task[Any]) -> None:
            if task.cancelled():
                self.shared.abort(call)

        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(abort_if_cancelled)
        try:
            yield
        finally:
            task.remove_done_callback(abort_if_cancelled)

    @property
    def has_failed(self) -> bool:
        """The engine has stopped for good, and not because it was closed."""
        return self._thread.has_failed

    def stats(self) -> EngineStats:
        """As they were before the step in progress."""
        return self.shared.stats()

    def get_tokenizer(self) -> Any:
        return self.validator.require_tokenizer("get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        return replace(self.validator.default_params)

    def close(self) -> None:
        """Wait for the step in progress, fail every request, and free the weights and the pool."""
        self._thread.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)
