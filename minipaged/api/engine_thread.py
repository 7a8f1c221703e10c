"""The one thread that touches the engine. Others leave it orders, which it reads between steps."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from minipaged.api.admission import AdmissionControl
from minipaged.api.subscription import News, Subscription
from minipaged.checks import summarise
from minipaged.engine.engine import Engine

logger = logging.getLogger("minipaged")

T = TypeVar("T")
IDLE_CHECK_SECONDS = 1
Letters = list[tuple[Subscription, News]]


class EngineStoppedError(RuntimeError):
    """The engine has failed or been closed, and serves nobody any more."""


class EngineThread:
    def __init__(self, build: Callable[[], Engine], max_queued: int | None) -> None:
        self.stopped: str | None = None  # why
        self._max_queued = max_queued
        self._changed = threading.Condition()  # guards the orders, the room and `stopped`
        self._orders: list[Callable[[], None]] = []
        self._subscribers: dict[str, Subscription] = {}
        self._letters: Letters = []
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(build, started), daemon=True)
        self._thread.start()
        started.result()

    def submit(self, subscription: Subscription) -> None:
        """Queue its requests, or raise and queue none."""
        with self._changed:
            self.require_running()
            self.room.admit(list(subscription.requests.values()))
            self._order(lambda: self._enqueue(subscription))

    def abort(self, subscription: Subscription) -> None:
        with self._changed:
            if not self.stopped:
                self._order(lambda: self._abort(subscription))

    def ask(self, question: Callable[[], T]) -> Future[T]:
        """Call a function between two steps, when the engine's books are consistent."""
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()
        with self._changed:
            self.require_running()
            self._order(lambda: answer.set_result(question()))
        return answer

    def require_running(self) -> None:
        if self.stopped:
            raise EngineStoppedError(self.stopped)

    def close(self) -> None:
        with self._changed:
            self.stopped = self.stopped or "The engine has been closed."
            self._changed.notify()
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join()

    def _order(self, order: Callable[[], None]) -> None:
        self._orders.append(order)
        self._changed.notify()

    def _run(self, build: Callable[[], Engine], started: Future[None]) -> None:
        try:
            # Built here too: a second thread with OpenMP workers of its own would slow ours down.
            self.engine = build()
            self._measure()
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        try:
            while self._between_steps():
                for output in self.engine.step():
                    find = self._subscribers.pop if output.finished else self._subscribers.get
                    if subscription := find(output.request_id):
                        self._letters.append((subscription, output))
        except BaseException as error:
            logger.exception("The engine failed.")
            self.stopped = f"The engine failed: {summarise(error)}"
        self._turn_everyone_away()

    def _between_steps(self) -> bool:
        """Carry out orders until there is a step to run. False if it is time to stop."""
        with self._changed:
            while not self.stopped:
                while self._orders:
                    self._orders.pop(0)()
                self._measure()
                self._deliver()  # only now, so that whoever has an answer finds its place free
                if self.engine.has_unfinished_requests():
                    return True
                self._changed.wait_for(lambda: self._orders or self.stopped, IDLE_CHECK_SECONDS)
                self.engine.runner.check_health()
        return False

    def _measure(self) -> None:
        self.room = AdmissionControl(self.engine, self._max_queued)
        self.stats = self.engine.stats()

    def _enqueue(self, subscription: Subscription) -> None:
        for request_id, request in subscription.requests.items():
            self._subscribers[request_id] = subscription
            if not self.stopped:
                self.engine.enqueue(request)

    def _abort(self, subscription: Subscription) -> None:
        for request_id, request in subscription.requests.items():
            if self._subscribers.get(request_id) is subscription:
                self.engine.abort_request(request_id)
                self._letters.append((self._subscribers.pop(request_id), request.output()))

    def _turn_everyone_away(self) -> None:
        with self._changed:
            for order in self._orders:
                with suppress(Exception):  # the engine may be in any state
                    order()
            waiting = set(self._subscribers.values())
            self._letters += [(each, EngineStoppedError(self.stopped)) for each in waiting]
            self._deliver()
        with suppress(Exception):
            self.engine.close()
            self._measure()

    def _deliver(self) -> None:
        """One wake-up for each event loop, rather than one for each token."""
        by_loop: dict[Any, Letters] = defaultdict(list)
        for subscription, news in self._letters:
            by_loop[subscription.loop].append((subscription, news))
        self._letters = []
        for loop, letters in by_loop.items():
            with suppress(RuntimeError):  # that loop has been closed
                loop.call_soon_threadsafe(_post, letters)


def _post(letters: Letters) -> None:
    for subscription, news in letters:
        subscription.post(news)
