"""Where a caller on an event loop waits for its requests' outputs."""

import asyncio
from collections.abc import AsyncIterator

from minipaged.engine.request import Request
from minipaged.outputs import RequestOutput

News = RequestOutput | Exception


class Subscription:
    """Each output holds all the earlier ones, so only the newest is kept.

    A caller that reads slowly, or not at all, therefore delays nobody and piles nothing up.
    """

    def __init__(self, requests: list[Request]) -> None:
        self.requests = {request.request_id: request for request in requests}
        self.loop = asyncio.get_running_loop()
        self._unread: dict[str, RequestOutput] = {}
        self._failure: Exception | None = None
        self._has_news = asyncio.Event()

    def post(self, news: News) -> None:
        """Call on the subscription's own loop."""
        if isinstance(news, Exception):
            self._failure = news
        else:
            self._unread[news.request_id] = news
        self._has_news.set()

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        unfinished = len(self.requests)
        while unfinished:
            if self._unread:
                output = self._unread.pop(next(iter(self._unread)))
                if error := self.requests[output.request_id].error:
                    raise error
                unfinished -= output.finished
                yield output
            elif self._failure:
                raise self._failure
            else:
                self._has_news.clear()
                await self._has_news.wait()
