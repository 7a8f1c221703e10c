"""A line of log and an X-Request-Id header for each request. No prompt or key is ever logged."""

import json
import logging
import re
import time
from collections.abc import Iterator
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minipaged.serve.metrics import Metrics
from minipaged.serve.record import SAFE_ID, RequestRecord, start_record

logger = logging.getLogger("minipaged.requests")
logger.addHandler(logging.NullHandler())  # silent inside a program that has not set up logging

POLLED_PATHS = ("/health", "/metrics", "/pool")
CLIENT_LEFT = 499  # nginx's status for it
LONGEST_VALUE = 300
# Such an id lets anyone who has the key read a stored conversation, so only its start is logged.
STORED_ID = re.compile(r"((?:resp|msg|rs|fc)_[0-9a-f]{8})[0-9a-f]+")


class RequestLog:
    def __init__(self, app: ASGIApp, metrics: Metrics, key: str | None) -> None:
        self.app, self.metrics, self.key = app, metrics, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        record = start_record(scope)
        record.take_id(Headers(scope=scope).get("x-request-id"))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = list(message.get("headers", ()))
                MutableHeaders(scope=message)["x-request-id"] = record.id
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            self.metrics.count_outcome(record)
            self._write(scope, record)

    def _write(self, scope: Scope, record: RequestRecord) -> None:
        if record.error:
            level = logging.ERROR if record.error.status >= 500 else logging.WARNING
        else:
            level = logging.DEBUG if scope["path"] in POLLED_PATHS else logging.INFO
        if logger.isEnabledFor(level):
            pairs = (f"{name}={self._quote(value)}" for name, value in self._fields(scope, record))
            logger.log(level, " ".join(pairs))

    def _fields(self, scope: Scope, record: RequestRecord) -> Iterator[tuple[str, Any]]:
        yield "id", record.id
        yield "client", (scope.get("client") or ["unknown"])[0]
        yield "method", scope["method"]
        yield "route", scope["path"]  # without the query, where some clients put a key
        yield "status", record.status or CLIENT_LEFT
        if record.answers:
            yield from self._answer_fields(record)
        yield "total", time.monotonic() - record.arrival_time
        if record.error:
            yield "error", record.error.cause
        elif record.was_abandoned:
            yield "error", "The client disconnected."

    def _answer_fields(self, record: RequestRecord) -> Iterator[tuple[str, Any]]:
        requests = record.answers.requests
        choices = [choice for request in requests for choice in request.branches]
        yield "response", record.answers.id
        yield "prompt_tokens", sum(len(request.prompt_token_ids) for request in requests)
        yield "cached_tokens", sum(r.branches[0].sequence.num_cached_tokens or 0 for r in requests)
        yield "output_tokens", sum(choice.num_generated for choice in choices)
        if not record.error:
            yield "finish", "+".join(sorted({each.finish_reason or "abort" for each in choices}))
        times = [each for request in requests if (each := self.metrics.times.get(request))]
        if times:
            yield "queued", min(each.queued for each in times)
        if first_tokens := [each.first_token for each in times if each.first_token]:
            yield "first_token", min(first_tokens) - record.arrival_time

    def _quote(self, value: Any) -> str:
        """JSON's escapes keep a client's text on its line, and inside its field."""
        if not isinstance(value, str):
            return f"{value:.3f}s" if isinstance(value, float) else str(value)
        text = value.replace(self.key, "***") if self.key else value
        text = STORED_ID.sub(r"\1", text)
        is_plain = SAFE_ID.fullmatch(text) and "=" not in text
        return text if is_plain else json.dumps(text[:LONGEST_VALUE])
