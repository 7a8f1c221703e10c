"""The names by which a server without a key may be called.

A web page can point its own name at this machine (DNS rebinding), and the browser then lets it read
our replies. Only the Host header tells: it still holds the page's name.
"""

import ipaddress
import re
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minipaged import checks
from minipaged.serve.errors import ApiError
from minipaged.serve.origins import read_list

# Nobody can register these. A container calls its machine host.docker.internal.
LOCAL_NAMES = ("localhost", "*.localhost", "*.internal")
NAME = re.compile(r"\*|(\*\.)?[a-z0-9_.-]+")


def read_hosts(flags: list[str]) -> list[str]:
    names = [each.lower() for each in read_list("--allowed-hosts", flags)]
    for name in names:
        if not NAME.fullmatch(name):
            checks.reject("--allowed-hosts", "a name without a port, *.example.com or *", name)
    return names


class RequireHost:
    def __init__(self, app: ASGIApp, names: Collection[str]) -> None:
        self.app = app
        trusted = [*LOCAL_NAMES, socket.gethostname().lower(), *names]
        self.check = TrustedHostMiddleware(_send_nothing, trusted, www_redirect=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and scope["path"] != "/health":  # probes send any name
            host = Headers(scope=scope).get("host", "")
            if not _is_ip_address(host) and await self._is_refused(scope, receive):
                problem = (
                    f"This server has no API key, and may not be called as {host[:200]!r}. "
                    "Start it with that name in --allowed-hosts, or with --api-key."
                )
                app = ApiError(400, problem, code="host_not_allowed").response()
        await app(scope, receive, send)

    async def _is_refused(self, scope: Scope, receive: Receive) -> bool:
        """Starlette decides. Its own reply is dropped, since it does not say what to do."""
        refusal: list[Message] = []

        async def keep(message: Message) -> None:
            refusal.append(message)

        await self.check(scope, receive, keep)
        return bool(refusal)


async def _send_nothing(scope: Scope, receive: Receive, send: Send) -> None:
    pass


def _is_ip_address(host: str) -> bool:
    """An address is not looked up, so it cannot be pointed elsewhere."""
    try:
        ipaddress.ip_address(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
    return True
