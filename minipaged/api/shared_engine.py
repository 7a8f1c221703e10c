"""How several threads share one engine.

Every caller loops over `step` until its own call is over. One thread at a time really runs the
step, for everybody, and the others wait for it. Anything else that changes the engine is a command,
which runs between two steps.

There is no background thread. It would get OpenMP workers of its own, and with more workers than
cores OpenMP stops spinning between kernels, which slows a lone request by about a third.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from minipaged.api.call import Call
from minipaged.engine.engine import Engine
from minipaged.engine.fork_guard import is_forked, refuse_if_forked
from minipaged.engine.interrupts import defer_interrupts
from minipaged.outputs import RequestOutput

T = TypeVar("T")


class SharedEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # It guards all below, and is never held during a step. It is re-entrant, since the garbage
        # collector can close an abandoned stream on any line.
        self._changed = threading.Condition()
        self._owner: int | None = None  # the thread that is running a step or commands
        self._commands: deque[Callable[[], None]] = deque()
        self._calls: dict[str, Call] = {}  # by the ids of their unfinished requests

    def submit(self, call: Call) -> None:
        refuse_if_forked()
        self._command(partial(self._enqueue, call))

    @defer_interrupts()
    def step(self, unless: Callable[[], bool]) -> None:
        """Run `Engine.step`, or wait for the one that another thread is running.

        `unless` is asked under the lock, as a step may have ended since the caller last looked.
        """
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
        tell_callers = partial(self._deliver, [])  # if a second Ctrl-C abandons the step
        try:
            tell_callers = partial(self._deliver, self.engine.step())
        except Exception as error:
            tell_callers = partial(self._fail_step, error)
        finally:
            with self._changed:
                self._commands.appendleft(tell_callers)
                self._owner = None
                self._run_commands()

    def abort(self, call: Call) -> None:
        """Never waits for a step, so it is safe in a finaliser."""
        self._command(partial(self._abort, call))

    def between_steps(self, function: Callable[[], T]) -> Future[T]:
        """Call a function as soon as the engine's state is consistent."""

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
    def between_steps_and_wait(self, function: Callable[[], None]) -> None:
        """From inside a step it cannot wait, and the function runs when that step ends."""
        future = self.between_steps(function)
        with self._changed:
            if self._owner != threading.get_ident():
                with defer_interrupts(unless_repeated=True):
                    self._changed.wait_for(future.done)
                future.result()

    def close_engine(self) -> None:
        if not is_forked():
            self.between_steps_and_wait(self.engine.close)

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
                self._empty_queue()
            finally:
                self._owner = None
                self._changed.notify_all()

    def _empty_queue(self) -> None:
        while self._commands:
            self._commands.popleft()()

    def _enqueue(self, call: Call) -> None:
        call_id = object()
        try:
            for request_id, request in call.requests.items():
                self.engine.enqueue(request, call_id)
                self._calls[request_id] = call
        except ValueError as error:  # the engine has been closed
            self._fail(call, error)

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if call := self._calls.get(output.request_id):
                self._post(call, output)
                if output.finished:
                    del self._calls[output.request_id]
        if not self.engine.requests:  # whoever is left was ended from outside, as `LLM.close` does
            for call in set(self._calls.values()):
                self._abort(call)

    def _post(self, call: Call, output: RequestOutput) -> None:
        call.post(output)

    def _abort(self, call: Call) -> None:
        """The caller gets a last output for each request."""
        unfinished = [key for key in call.requests if self._calls.get(key) is call]
        self.engine.abort_request(unfinished)
        for request_id in unfinished:
            del self._calls[request_id]
            self._post(call, call.requests[request_id].output())

    def _fail(self, call: Call, error: Exception) -> None:
        call.fail(error)
        self._abort(call)

    def _fail_step(self, error: Exception) -> None:
        """A failed forward pass hits the calls in it. Any other failure hits them all."""
        hit = set(self._calls.values())
        if chunks := self.engine.executing:
            branches = [self.engine.branches.get(chunk.sequence) for chunk in chunks]
            hit &= {self._calls.get(each.request.request_id) for each in branches if each}
        for call in hit:
            self._fail(call, error)
