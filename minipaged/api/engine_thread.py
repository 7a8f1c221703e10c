"""The thread that runs steps for callers on an event loop."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from minipaged.api.serving_engine import ServingEngine
from minipaged.checks import summarise
from minipaged.engine.engine import Engine

logger = logging.getLogger("minipaged")

IDLE_CHECK_SECONDS = 1


class EngineThread:
    def __init__(self, build: Callable[[], Engine], max_queued: int | None) -> None:
        self.has_failed = False
        started: Future[None] = Future()
        arguments = build, max_queued, started
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()
        started.result()

    def close(self) -> None:
        self.shared.stop("The engine has been closed.")
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join()

    def _run(
        self, build: Callable[[], Engine], max_queued: int | None, started: Future[None]
    ) -> None:
        try:
            # Built here too, so that only this thread has OpenMP workers.
            self.shared = shared = ServingEngine(build(), max_queued, self._on_failure)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        try:
            while not shared.stopped:
                if shared.wait_for_work(IDLE_CHECK_SECONDS):
                    shared.step(unless=lambda: shared.stopped is not None)
                else:
                    shared.engine.runner.check_health()
        except BaseException as error:
            self._stop_for(error)
        with suppress(Exception):  # the engine may be in any state
            shared.close_engine()

    def _on_failure(self, error: Exception) -> None:
        """A failed forward pass changes no request, and memory may be there for the next step.

        After any other failure, the block tables cannot be trusted.
        """
        engine = self.shared.engine
        if not engine.executing and not isinstance(error, MemoryError):
            return self._stop_for(error)
        try:
            engine.runner.check_health()
        except Exception as lasting:
            return self._stop_for(lasting)
        logger.error("A step failed, and with it the requests that were in it.", exc_info=error)

    def _stop_for(self, error: BaseException) -> None:
        logger.error("The engine failed.", exc_info=error)
        self.shared.stop(f"The engine failed: {summarise(error)}")
        self.has_failed = True
