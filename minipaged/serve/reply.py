"""Sending a reply, and aborting its requests if the client disconnects."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from minipaged.api.async_call import AsyncCall
from minipaged.api.async_llm import AsyncLLM
from minipaged.outputs import RequestOutput
from minipaged.serve.answers import Answers
from minipaged.serve.errors import ApiError, answer_failed
from minipaged.serve.record import RequestRecord, record_of
from minipaged.serve.responses_output import ResponseAnswer

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


class Reply(Response):
    """Admission comes before the first byte, so a refusal is a status and never half a stream."""

    def __init__(self, llm: AsyncLLM, answers: Answers | ResponseAnswer) -> None:
        super().__init__()
        self.llm, self.answers = llm, answers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        with self.llm.subscribe(self.answers.requests) as outputs:
            record.answers = self.answers
            is_streamed = self.answers.is_streamed
            answering = asyncio.create_task(
                self._stream(outputs, send, record) if is_streamed else self._whole(outputs)
            )
            leaving = asyncio.create_task(_until_disconnect(receive))
            try:
                done, _ = await asyncio.wait([answering, leaving], return_when="FIRST_COMPLETED")
            finally:
                answering.cancel()
                leaving.cancel()
        record.was_abandoned = answering not in done
        if record.was_abandoned:
            self.answers.abandon()
        elif response := answering.result():
            await response(scope, receive, send)

    async def _whole(self, outputs: AsyncCall) -> Response | None:
        try:
            async for result in outputs:
                self._take(result)
        except Exception as error:  # the engine has logged any traceback
            return ApiError.from_exception(error).response()
        return await self._format(lambda: JSONResponse(self.answers.whole()), is_large=True)

    async def _stream(
        self, outputs: AsyncCall, send: Send, record: RequestRecord
    ) -> Response | None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for result in outputs:
                is_first = result.request_id not in self.answers.results  # and may hold an echo
                self._take(result)
                events = partial(self.answers.events, result)
                if body := await self._format(events, is_large=is_first):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            ending = self.answers.last_events(None)
        except Exception as error:  # the status has been sent, so this is the last event
            record.error = ApiError.from_exception(error)
            ending = self.answers.last_events(record.error)
        await send({"type": "http.response.body", "body": ending})
        return None

    def _take(self, result: RequestOutput) -> None:
        """An answer may fail its constraint. If all do, so does the request."""
        results = self.answers.results
        results[result.request_id] = result
        if result.finished and len(results) == len(self.answers.requests):
            outputs = (output for each in results.values() for output in each.outputs)
            if all(output.finish_reason == "error" for output in outputs):
                raise answer_failed(str(result.outputs[0].stop_reason))

    async def _format(self, make: Callable[[], Any], is_large: bool) -> Any:
        """Logprobs and echoes are formatted on a thread, so that they block no other stream."""
        is_slow = is_large and self.answers.is_slow_to_format
        return await asyncio.to_thread(make) if is_slow else make()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
