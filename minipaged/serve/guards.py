"""What stands before the routes: the key, and the size of a body."""

import asyncio
import secrets

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from minipaged.serve import limits
from minipaged.serve.errors import ApiError

OPEN_PATHS = ("/", "/health")  # neither tells anything about the model or its users


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self.app, self.key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.strip().encode("latin-1"), self.key)
            if scheme.lower() != "bearer" or not matches:
                problem = "Send the server's key as 'Authorization: Bearer KEY'."
                app = ApiError(401, problem, code="invalid_api_key").response()
        await app(scope, receive, send)


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {limits.BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"The body did not arrive in {limits.BODY_SECONDS} seconds.") from None
    return bytes(body)
