"""Checking the API key, before any route."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from minipaged.serve.errors import ApiError

OPEN_PATHS = ("/", "/health")  # neither tells anything about the model or its users


def bearer_token(scope: Scope) -> str:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self.app, self.key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and scope["path"] not in OPEN_PATHS:
            given = bearer_token(scope)
            if not secrets.compare_digest(given.encode("latin-1"), self.key):
                problem = "Send the server's key as 'Authorization: Bearer KEY'."
                refusal = ApiError(401, problem, code="invalid_api_key")
                refusal.cause = f"The API key is {'wrong' if given else 'missing'}."
                app = refusal.response()
        await app(scope, receive, send)
