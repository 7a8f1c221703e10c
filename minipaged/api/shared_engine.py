"""How many callers share one engine.

A caller queues commands, and reads outputs from its subscription. Commands run between steps. A
caller with nothing to read runs the next step, for everybody, unless another thread is running one.
An event loop must not block, so `AsyncLLM` has a thread that does nothing but run steps.

`LLM` has no such thread. A second thread gets OpenMP workers of its own, and with more workers than
cores OpenMP stops spinning between kernels, which slows a lone request by about a third.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from minipaged.api.admission import AdmissionControl
from minipaged.api.subscription import Subscription, wake_readers
from minipaged.engine.engine import Engine
from minipaged.engine.fork_guard import is_forked, refuse_if_forked
from minipaged.engine.interrupts import defer_interrupts, raise_deferred_interrupt
from minipaged.outputs import EngineStats, RequestOutput

T = TypeVar("T")


class EngineStoppedError(RuntimeError):
    """The engine has failed or been closed, and serves nobody any more."""


class SharedEngine:
    def __init__(
        self,
        engine: Engine,
        max_queued: int | None = None,
        on_failure: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        """`on_failure` hears of a step that raised, before its callers do. It may call `stop`."""
        self.engine = engine
        self.stopped: str | None = None  # why
        self._max_queued, self._on_failure = max_queued, on_failure
        # It guards all below, and is never held during a step. It is re-entrant, since the garbage
        # collector can close an abandoned stream on any line.
        self._changed = threading.Condition()
        self._owner: int | None = None  # the thread that is running a step or commands
        self._commands: deque[Callable[[], None]] = deque()
        self._subscribers: dict[str, Subscription] = {}  # by request id
        self._undelivered: list[tuple[Subscription, RequestOutput | Exception]] = []
        self._publish()

    def follow(
        self, subscription: Subscription, read: Callable[[RequestOutput], Any] = lambda each: each
    ) -> Generator[Any, None, None]:
        """Submit, and yield `read` of each output unless that is empty. Leaving early aborts."""
        try:
            try:
                self.submit(subscription)
                while subscription.num_unfinished:
                    raise_deferred_interrupt()
                    if not subscription.is_ready():
                        self.step(unless=subscription.is_ready)
                    elif value := read(subscription.take()):
                        yield value
            finally:
                self.abort(subscription)
        except KeyboardInterrupt:  # it may have come just before the abort above
            self.abort(subscription)
            raise

    @defer_interrupts()
    def step(self, unless: Callable[[], Any]) -> None:
        """Run a step, or wait for the one that another thread is running."""
        refuse_if_forked()
        with self._changed:
            if self._owner == threading.get_ident():
                raise RuntimeError("A logits processor or a listener cannot run its own engine.")
            if unless():
                return
            if self._owner is not None:
                with defer_interrupts(unless_repeated=True):
                    self._changed.wait()
                return
            self._owner = threading.get_ident()
        failure = None
        try:
            self.engine.run_step()
        except Exception as error:
            failure = error
        finally:
            with self._changed:
                self._commands.appendleft(partial(self._collect_outputs, failure))
                self._owner = None
                self._run_commands()

    def wait_for_work(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._subscribers or self.stopped), timeout)

    @defer_interrupts()
    def submit(self, subscription: Subscription) -> None:
        """Queue its requests as one call, or raise and queue none."""
        refuse_if_forked()
        with self._changed:
            self.require_running()
            self._admission.admit(list(subscription.requests.values()))
            self._command(partial(self._enqueue, subscription))

    def abort(self, subscription: Subscription) -> None:
        """Never waits for a step, so it is safe in a finaliser."""
        self._command(partial(self._abort, subscription))

    def stop(self, reason: str) -> None:
        """Fail every call, present and future, with `EngineStoppedError`."""
        if not is_forked():
            with self._changed:
                self.stopped = self.stopped or reason
                self._command(self._fail_all_if_stopped)

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Call a function between two steps, when the engine's state is consistent."""

        def command() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        refuse_if_forked()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._command(command)
        return future

    @defer_interrupts()
    def call_and_wait(self, function: Callable[[], None]) -> None:
        """From inside a step it cannot wait, and the function runs when that step ends."""
        future = self.call(function)
        with self._changed:
            if self._owner != threading.get_ident():
                with defer_interrupts(unless_repeated=True):
                    self._changed.wait_for(future.done)
                future.result()

    def close_engine(self) -> None:
        """Abort every request, and free the weights and the pool."""
        if not is_forked():
            self.call_and_wait(self.engine.close)

    def stats(self) -> EngineStats:
        """As they were before the step in progress."""
        refuse_if_forked()
        with self._changed:
            return self._stats

    def require_running(self) -> None:
        if self.stopped:
            raise EngineStoppedError(self.stopped)

    @defer_interrupts()
    def _command(self, command: Callable[[], None]) -> None:
        if not is_forked():
            with self._changed:
                self._commands.append(command)
                self._run_commands()

    def _run_commands(self) -> None:
        """If the engine is in use, its owner will come here when it is done."""
        while self._commands and self._owner is None:
            self._owner = threading.get_ident()
            try:
                while self._commands:
                    self._commands.popleft()()
                self._publish()
            finally:
                self._owner = None
                self._changed.notify_all()

    def _publish(self) -> None:
        self._stats = self.engine.stats()
        self._admission = AdmissionControl(self.engine.scheduler, self._max_queued)
        # Only now, so that a caller who has its answer finds its seat free.
        outputs, self._undelivered = self._undelivered, []
        for subscription, output in outputs:
            subscription.post(output)
        wake_readers({subscription for subscription, _ in outputs})

    def _enqueue(self, subscription: Subscription) -> None:
        try:
            for request_id, request in subscription.requests.items():
                self.engine.enqueue(request, call_id=subscription)
                self._subscribers[request_id] = subscription
        except ValueError as error:  # the engine has been closed
            self._abort(subscription, error)

    def _abort(self, subscription: Subscription, error: Exception | None = None) -> None:
        """The caller gets the error, or else a last output for each request."""
        live = [key for key in subscription.requests if self._subscribers.get(key) is subscription]
        self.engine.abort_request(live)
        for request_id in live:
            del self._subscribers[request_id]
            if error is None:
                self._undelivered.append((subscription, subscription.requests[request_id].output()))
        if error is not None:
            self._undelivered.append((subscription, error))

    def _collect_outputs(self, failure: Exception | None) -> None:
        engine = self.engine
        if failure:
            self._on_failure(failure)
            self._fail_all_if_stopped()
            self._fail_calls(failure)
        for request_id, request in list(engine.advanced.items()):
            subscriber = self._subscribers.get(request_id)
            if request.finished:
                self._subscribers.pop(request_id, None)
            if subscriber and (request.finished or not subscriber.final_only):
                self._undelivered.append((subscriber, request.output()))
        engine.advanced.clear()
        if not engine.requests:  # whoever is left was ended from outside, as `LLM.close` does
            for subscription in set(self._subscribers.values()):
                self._abort(subscription)

    def _fail_calls(self, failure: Exception) -> None:
        """A failed forward pass hits the calls in it. Any other failure hits them all."""
        hit = [self.engine.branches.get(chunk.sequence) for chunk in self.engine.executing]
        hit_ids = [each.request.request_id for each in hit if each] if hit else self._subscribers
        for subscription in {self._subscribers.get(key) for key in hit_ids}:
            if subscription:
                self._abort(subscription, failure)

    def _fail_all_if_stopped(self) -> None:
        """It leaves the engine alone, which may be in any state."""
        if self.stopped:
            for subscription in set(self._subscribers.values()):
                self._undelivered.append((subscription, EngineStoppedError(self.stopped)))
            self._subscribers.clear()
