"""One call's requests, and the outputs that its caller has yet to read."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress

from minipaged.engine.request import BaseRequest
from minipaged.outputs import RequestOutput


class Subscription:
    """Each output holds all the earlier ones, so only a request's newest is kept.

    A caller that reads slowly, or not at all, therefore delays nobody and piles nothing up.
    """

    def __init__(self, requests: Sequence[BaseRequest], final_only: bool = False) -> None:
        self.requests = {request.request_id: request for request in requests}
        self.final_only = final_only
        self.num_unfinished = len(self.requests)  # as far as the caller has read
        # One thread may post while another takes: each does one atomic operation on these.
        self._unread: OrderedDict[str, RequestOutput] = OrderedDict()
        self._failure: Exception | None = None

    def post(self, output: RequestOutput | Exception) -> None:
        """A failure is the last thing posted. The outputs before it can still be read."""
        if self._failure:
            return
        if isinstance(output, Exception):
            self._failure = output
        elif error := self.requests[output.request_id].error:
            self._failure = error
        else:
            self._unread[output.request_id] = output

    def is_ready(self) -> bool:
        return bool(self._unread or self._failure)

    def take(self) -> RequestOutput:
        """Call when it `is_ready`. Raises the error of a request that has failed."""
        if self._failure and not self._unread:
            raise self._failure
        _, output = self._unread.popitem(last=False)
        self.num_unfinished -= output.finished
        return output


class AsyncSubscription(Subscription):
    def __init__(self, requests: Sequence[BaseRequest]) -> None:
        super().__init__(requests)
        self.loop = asyncio.get_running_loop()
        self.posted = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        while self.num_unfinished:
            if self.is_ready():
                yield self.take()
            else:
                self.posted.clear()
                await self.posted.wait()


def wake_readers(subscriptions: Iterable[Subscription]) -> None:
    """One wake-up for each event loop, rather than one for each token."""
    by_loop = defaultdict(list)
    for subscription in subscriptions:
        if isinstance(subscription, AsyncSubscription):
            by_loop[subscription.loop].append(subscription.posted)
    for loop, events in by_loop.items():
        with suppress(RuntimeError):  # that loop has been closed
            loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
