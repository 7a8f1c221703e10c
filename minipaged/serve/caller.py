"""Who is calling, and so whose cached prefixes a request may use."""

import hashlib
import json
from typing import NamedTuple, Self

from starlette.datastructures import Headers
from starlette.types import Scope

from minipaged.serve import protocol
from minipaged.serve.api_key import bearer_token


class Caller(NamedTuple):
    credential: str  # a hash of the key that was sent, even to a server that needs none
    address: str
    # A proxy's word for the address. It only adds to `address`, since a client can send it too.
    forwarded_for: list[str]

    @classmethod
    def of(cls, scope: Scope) -> Self:
        address = (scope.get("client") or [""])[0]
        forwarded_for = Headers(scope=scope).getlist("x-forwarded-for")
        return cls(_hash(bearer_token(scope)), address, forwarded_for)


def cache_salt(asked: protocol.Generation, caller: Caller | None) -> str | None:
    """A prefix hit tells that someone has sent the same words, so each caller has a cache apart.

    The two kinds of salt begin differently, so none that a client chooses is another's default.
    A batch file has no caller, and its lines share one cache.
    """
    if asked.cache_salt is not None:
        return f"chosen:{asked.cache_salt}"
    if caller is None:
        return None
    return f"caller:{_hash([*caller, asked.user, asked.safety_identifier])}"


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
