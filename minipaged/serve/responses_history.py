"""The conversation of a request to `/v1/responses`, as chat messages.

A *history* has a message for each item. `join_turns` makes the messages that a template expects.
"""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

from minipaged import checks
from minipaged.serve import limits
from minipaged.serve.errors import ApiError
from minipaged.serve.response_store import ResponseStore, not_stored
from minipaged.text.chat import SYSTEM_ROLES

Json = dict[str, Any]

# Stands where turns were dropped. Without it, the system messages of the first turn that is left
# would be stored as opening ones, and never be dropped.
_GAP = {"role": "gap"}
# For each type of part, the key of its text.
_TEXT_KEYS = {
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "refusal": "refusal",
}


class HistoryReader:
    """For one request. A few ids can stand for much text, so what they bring in is limited."""

    def __init__(self, store: ResponseStore, credential: str | None) -> None:
        self.store, self.credential = store, credential
        self.recalled_bytes = 0

    def read(self, previous_id: str | None, items: Any) -> list[Json]:
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        if not isinstance(items, list) or not (items or previous_id):
            checks.reject("input", "a string or a non-empty list of items", items)
        checks.integer("The number of items in input", len(items), 0, limits.MESSAGES - 1)
        history = list(self._previous(previous_id)) if previous_id else []
        for index, item in enumerate(items):
            where = f"input[{index}]"
            history.append(_message(where, self._look_up(where, item)))
        return history

    def _previous(self, response_id: str) -> Iterator[Json]:
        if not (stored := self.store.find(self.credential, response_id)):
            code = "previous_response_not_found"  # on this, some clients send it all again
            raise not_stored(400, response_id, "previous_response_id", code)
        yield from self._recall(stored.history)
        for item in stored.output.values():
            yield _message("output", self._recall(item))

    def _look_up(self, where: str, item: Any) -> Json:
        if not isinstance(item, dict):
            checks.reject(where, "an object", item)
        if not is_reference(item):
            return item
        if not isinstance(item_id := item.get("id"), str):
            checks.reject(f"{where}.id", "a string", item_id)
        if not (found := self.store.find_item(self.credential, item_id)):
            raise not_stored(400, item_id, where, "item_not_found")
        return self._recall(found)

    def _recall(self, encoded: bytes) -> Any:
        self.recalled_bytes += len(encoded)
        if self.recalled_bytes > limits.BODY_BYTES:
            raise ValueError(
                f"The stored items that this request refers to hold over {limits.BODY_BYTES:,} "
                "bytes. Send a shorter conversation as input."
            )
        return json.loads(encoded)


def is_reference(item: Any) -> bool:
    """A reference may leave its type out, and so may a message."""
    if not isinstance(item, dict):
        return False
    is_bare_id = item.get("type") is None and "id" in item and "role" not in item
    return is_bare_id or item.get("type") == "item_reference"


def without_oldest_turns(history: list[Json], fits: Callable[[list[Json]], bool]) -> list[Json]:
    """Drop as few turns as will do. The opening system messages and the last turn always stay.

    A turn begins where the user speaks, so a call is never parted from its result.
    """
    if fits(history):
        return history
    others = (i for i, message in enumerate(history) if message["role"] not in SYSTEM_ROLES)
    first = next(others, len(history))
    starts = []
    for index in range(first + 1, len(history)):
        if history[index]["role"] == "user":
            start = index
            while history[start - 1]["role"] in SYSTEM_ROLES:  # these were written for this turn
                start -= 1
            starts.append(start)
    if not starts:
        return history

    def kept(start: int) -> list[Json]:
        return [*history[:first], _GAP, *history[start:]]

    best = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(kept(start)))
    return kept(starts[best])


def join_turns(instructions: str | None, history: list[Json]) -> list[Json]:
    """An answer's reasoning, text and calls are separate items, and its reasoning comes first."""
    groups: list[list[Json]] = []
    has_text = False  # the last group
    for message in history:
        if message == _GAP:
            continue
        is_same_role = bool(groups) and groups[-1][0]["role"] == message["role"] == "assistant"
        if not is_same_role or (has_text and (message.get("content") or message.get("reasoning"))):
            groups.append([])
            has_text = False
        groups[-1].append(message)
        has_text = has_text or bool(message.get("content"))
    messages = list(map(_joined, groups))
    if instructions and messages[0]["role"] in SYSTEM_ROLES:
        messages[0]["content"] = f"{instructions}\n\n{messages[0]['content']}"
    elif instructions:
        messages.insert(0, {"role": "system", "content": instructions})
    return messages


def _joined(group: list[Json]) -> Json:
    return group[0] | {
        "content": "".join(each.get("content", "") for each in group),
        "reasoning": "\n".join(e["reasoning"] for e in group if e.get("reasoning")) or None,
        "tool_calls": [call for each in group for call in each.get("tool_calls", ())] or None,
    }


def _message(where: str, item: Json) -> Json:
    match item.get("type") or "message":
        case "message":
            checks.one_of(f"{where}.role", item.get("role"), ["user", "assistant", *SYSTEM_ROLES])
            return {"role": item["role"], "content": _text(f"{where}.content", item.get("content"))}
        case "reasoning":
            thought = _text(f"{where}.content", item.get("content") or "")
            return {"role": "assistant", "reasoning": thought}
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            if not isinstance(call_id := item.get("call_id"), str):
                checks.reject(f"{where}.call_id", "a string", call_id)
            output = _text(f"{where}.output", item.get("output"))
            return {"role": "tool", "tool_call_id": call_id, "content": output}
        case kind:
            raise ApiError(400, f"{where} has the type {kind!r}, which is not supported.", where)


def _text(where: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        checks.reject(where, "a string or a list of parts", content)
    texts = []
    for part in content:
        checks.one_of(f"The type of a part of {where}", part.get("type"), _TEXT_KEYS)
        if not isinstance(text := part.get(_TEXT_KEYS[part["type"]]), str):
            checks.reject(f"The text of a part of {where}", "a string", text)
        texts.append(text)
    return "\n".join(texts)
