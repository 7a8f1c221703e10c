"""Recent responses, kept in memory so that a later request can go on from them.

Each holds its whole conversation, and so needs no earlier one. All is kept as encoded JSON, whose
size is known and which no reader can change.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import pydantic_core

from minipaged.serve import limits
from minipaged.serve.errors import ApiError

Json = dict[str, Any]

BOOKKEEPING_BYTES = 1024  # an allowance for the Python objects around a response, and each item


@dataclass(frozen=True)
class Stored:
    id: str
    credential: str
    response: bytes  # as the client had it
    history: bytes  # the messages that it answers, without its instructions
    output: dict[str, bytes]  # its items, by their ids

    @property
    def size(self) -> int:
        items = sum(len(item) + BOOKKEEPING_BYTES for item in self.output.values())
        return len(self.response) + len(self.history) + items + BOOKKEEPING_BYTES


class ResponseStore:
    """It forgets the least recently used. Requests are read on threads, hence the lock."""

    def __init__(self) -> None:
        self.size = 0
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._response_of_item: dict[str, str] = {}
        self._lock = threading.Lock()

    def add(self, credential: str, history: bytes, response: Json) -> None:
        output = {item["id"]: pydantic_core.to_json(item) for item in response["output"]}
        encoded = pydantic_core.to_json(response)
        stored = Stored(response["id"], credential, encoded, history, output)
        with self._lock:
            self._responses[stored.id] = stored
            self._response_of_item |= dict.fromkeys(output, stored.id)
            self.size += stored.size
            while self.size > limits.STORED_BYTES:
                self._remove(next(iter(self._responses)))

    def find(self, credential: str | None, response_id: str) -> Stored | None:
        """Another credential's response is not found, just as if it had never been."""
        with self._lock:
            stored = self._responses.get(response_id)
            if stored is None or stored.credential != credential:
                return None
            self._responses.move_to_end(response_id)
            return stored

    def find_item(self, credential: str | None, item_id: str) -> bytes | None:
        stored = self.find(credential, self._response_of_item.get(item_id, ""))
        return stored.output[item_id] if stored else None

    def delete(self, response_id: str) -> None:
        with self._lock:
            if response_id in self._responses:
                self._remove(response_id)

    def _remove(self, response_id: str) -> None:
        stored = self._responses.pop(response_id)
        self.size -= stored.size
        for item_id in stored.output:
            del self._response_of_item[item_id]


def not_stored(
    status: int, wanted: str, param: str | None = None, code: str | None = None
) -> ApiError:
    problem = (
        f"{wanted[:200]!r} was not found. A running server keeps recent responses only, for the "
        "API key that made them, unless store was false. Send the whole conversation as input."
    )
    return ApiError(status, problem, param, code)
