"""Which other sites' pages may call the server from a browser."""

import json
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from minipaged import checks
from minipaged.serve.errors import ApiError

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9_.-]+)(:\d+)?")
DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")  # a browser leaves it out


def read_list(name: str, flags: list[str]) -> list[str]:
    """Each flag holds one value, several with commas between, or a JSON list as in vLLM."""
    values: list[object] = []
    for flag in flags:
        with checks.explain_failure(f"{name} is not a JSON list"):
            values += json.loads(flag) if flag.startswith("[") else flag.split(",")
    return [str(value).strip() for value in values]


def read_origins(flags: list[str]) -> list[str]:
    origins = []
    for given in read_list("--allowed-origins", flags):
        if not ORIGIN.fullmatch(origin := given.lower().removesuffix("/")):
            checks.reject("--allowed-origins", "* or like https://example.com:8443", given)
        origins.append(DEFAULT_PORT.sub(r"\1\2", origin))
    return origins


class RequireOrigin:
    """A browser asks permission (a preflight) before it sends JSON to another site.

    It sends a form or plain text unasked, and only hides the reply. So that must be refused here.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self.cors = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", "X-Request-Id"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self.cors
        if scope["type"] == "http" and (origin := self._refused_origin(scope)):
            problem = (
                f"Pages from {origin[:200]!r} may not call this server. See --allowed-origins."
            )
            app = ApiError(403, problem, code="origin_not_allowed").response()
        await app(scope, receive, send)

    def _refused_origin(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        if (origin := headers.get("origin")) is None or self.cors.is_allowed_origin(origin):
            return None
        if scope["method"] == "OPTIONS":
            return origin
        is_json = headers.get("content-type", "").split(";")[0].strip() == "application/json"
        is_ours = origin.partition("://")[2] == headers.get("host")
        return origin if scope["method"] == "POST" and not (is_json or is_ours) else None
