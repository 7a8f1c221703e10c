"""A call whose outputs are read on an event loop."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress

from minipaged.api.call import Call
from minipaged.engine.request import BaseRequest
from minipaged.outputs import RequestOutput


class AsyncCall(Call):
    def __init__(self, requests: Sequence[BaseRequest]) -> None:
        super().__init__(requests)
        self.loop = asyncio.get_running_loop()
        self.posted = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        """The outputs from before a failure are read first."""
        num_unfinished = len(self.requests)
        while num_unfinished:
            error = self.error  # before the outputs, which may be posted meanwhile
            if self.outputs:
                _, output = self.outputs.popitem(last=False)
                if output.finished:
                    num_unfinished -= 1
                yield output
            elif error is not None:
                raise error
            else:
                self.posted.clear()
                await self.posted.wait()


def wake_readers(calls: Iterable[Call]) -> None:
    """One wake-up for each event loop, rather than one for each token."""
    by_loop = defaultdict(list)
    for call in calls:
        if isinstance(call, AsyncCall):
            by_loop[call.loop].append(call.posted)
    for loop, events in by_loop.items():
        with suppress(RuntimeError):  # that loop has been closed
            loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
