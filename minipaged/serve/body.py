"""Receiving a request's body within its limits, then parsing and handling it on another thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from minipaged.api.admission import QueueFullError
from minipaged.serve import limits
from minipaged.serve.errors import ApiError
from minipaged.serve.protocol import Body, read_json
from minipaged.serve.record import record_of

T = TypeVar("T")
B = TypeVar("B", bound=Body)


class BodyReader:
    """Works off the event loop. Large bodies and grammars have threads of their own, so that they
    delay no ordinary request.
    """

    def __init__(self) -> None:
        self._executors = {is_large: ThreadPoolExecutor(1) for is_large in (False, True)}
        self._compilers = {is_large: ThreadPoolExecutor(4) for is_large in (False, True)}
        self._unread_bytes = 0

    async def read(self, request: Request, kind: type[B], handle: Callable[[B], T]) -> T:
        def parse(body: bytes) -> B:
            fields = read_json(body)
            if isinstance(fields, dict):  # first, so that a refusal has this id too
                record_of(request.scope).take_id(fields.get("request_id"))
            return kind.from_fields(fields)

        body = bytearray()
        try:
            await self._receive(request, body)
            is_large = len(body) > limits.LARGE_BODY
            executor = self._executors[is_large]
            asked = await asyncio.wrap_future(executor.submit(parse, bytes(body)))
            executors = self._compilers if asked.may_hold_grammar() else self._executors
            executor = executors[is_large or asked.may_recall_text()]
            return await asyncio.wrap_future(executor.submit(handle, asked))
        except ValueError as error:  # the client's fault here, and ours once a request runs
            raise ApiError.from_bad_input(error) from None
        finally:
            self._unread_bytes -= len(body)

    async def _receive(self, request: Request, body: bytearray) -> None:
        too_large = ApiError(413, f"The body is larger than {limits.BODY_BYTES:,} bytes.")
        if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    self._unread_bytes += len(piece)
                    if len(body) > limits.BODY_BYTES:
                        raise too_large
                    if len(body) > limits.LARGE_BODY and self._unread_bytes > limits.UNREAD_BYTES:
                        raise QueueFullError("Too many large requests at once. Try again soon.")
        except ClientDisconnect:
            raise ApiError(408, "The client disconnected before the body had arrived.") from None
        except TimeoutError:
            raise ApiError(408, f"The body took over {limits.BODY_SECONDS} seconds.") from None
