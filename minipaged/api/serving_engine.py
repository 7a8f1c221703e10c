"""A shared engine for callers on event loops, who must never wait for a step."""

from collections.abc import Callable

from minipaged.api.admission import AdmissionControl
from minipaged.api.async_call import wake_readers
from minipaged.api.call import Call
from minipaged.api.shared_engine import SharedEngine
from minipaged.engine.engine import Engine
from minipaged.engine.fork_guard import is_forked, refuse_if_forked
from minipaged.engine.interrupts import defer_interrupts
from minipaged.outputs import EngineStats, RequestOutput


class EngineStoppedError(RuntimeError):
    """The engine has failed or been closed, and serves nobody any more."""


class ServingEngine(SharedEngine):
    """Admission and `stats` are answered from what was measured after the last step."""

    def __init__(
        self, engine: Engine, max_queued: int | None, on_failure: Callable[[Exception], None]
    ) -> None:
        """`on_failure` hears of a step that raised, before its callers do. It may call `stop`."""
        super().__init__(engine)
        self.stopped: str | None = None  # why
        self._max_queued, self._on_failure = max_queued, on_failure
        self._with_news: set[Call] = set()
        self._measure()

    @defer_interrupts()
    def submit(self, call: Call) -> None:
        """Queue all of its requests, or raise and queue none."""
        refuse_if_forked()
        with self._changed:
            self.require_running()
            self._admission.admit(list(call.requests.values()))
            super().submit(call)

    def wait_for_work(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._calls or self.stopped), timeout)

    def stats(self) -> EngineStats:
        refuse_if_forked()
        with self._changed:
            return self._stats

    def stop(self, reason: str) -> None:
        """Fail every call, present and future, with `EngineStoppedError`."""
        if not is_forked():
            with self._changed:
                self.stopped = self.stopped or reason
                self._command(self._fail_all_if_stopped)

    def require_running(self) -> None:
        if self.stopped:
            raise EngineStoppedError(self.stopped)

    def _empty_queue(self) -> None:
        super()._empty_queue()
        self._measure()
        calls, self._with_news = self._with_news, set()
        wake_readers(calls)

    def _measure(self) -> None:
        self._stats = self.engine.stats()
        self._admission = AdmissionControl(self.engine.scheduler, self._max_queued)

    def _post(self, call: Call, output: RequestOutput) -> None:
        super()._post(call, output)
        self._with_news.add(call)

    def _fail(self, call: Call, error: Exception) -> None:
        super()._fail(call, error)
        self._with_news.add(call)

    def _fail_step(self, error: Exception) -> None:
        self._on_failure(error)
        self._fail_all_if_stopped()
        super()._fail_step(error)

    def _fail_all_if_stopped(self) -> None:
        """It leaves the engine alone, which may be in any state."""
        if self.stopped:
            for call in set(self._calls.values()):
                call.fail(EngineStoppedError(self.stopped))
                self._with_news.add(call)
            self._calls.clear()
