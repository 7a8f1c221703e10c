"""How model families write a tool call, and which way a chat template shows."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from minipaged.outputs import FunctionCall

PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call


class _Number(NamedTuple):
    """As the model wrote it. A float would round a long number, and overflow on 1e999."""

    text: str


_DECODER = json.JSONDecoder(strict=False, parse_float=_Number, parse_int=_Number)


class Parsers(NamedTuple):
    """The engine's options `tool_call_parser` and `reasoning_parser`."""

    tool_call: str | None = None
    reasoning: str | None = None


class ToolFormat(NamedTuple):
    opening: str  # the tags around a call. With none, the whole reply is the call
    closing: str
    arguments_key: str
    is_array: bool  # one pair of tags holds all the calls, as a JSON array
    signature: str  # a pattern that a chat template for this format writes

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """From (name, arguments)."""
        objects = [
            json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
            for name, arguments in calls
        ]
        if self.is_array:
            return f"{self.opening}[{', '.join(objects)}]{self.closing}"
        return "\n".join(f"{self.opening}\n{each}\n{self.closing}".strip() for each in objects)

    def read(self, written: str) -> tuple[list[FunctionCall] | None, str]:
        """The calls, or None if any is broken. With no closing tag, also the text after them."""
        rest = written.removeprefix(self.opening).removesuffix(self.closing)
        rest, has_json = rest.lstrip().removeprefix(PYTHON_TAG).lstrip(), False
        calls: list[FunctionCall] = []
        try:
            while rest.startswith(("{", "[")):
                value, end = _DECODER.raw_decode(rest)
                calls += map(read_call, value if isinstance(value, list) else [value])
                rest, has_json = rest[end:].lstrip().removeprefix(";").lstrip(), True
        except (ValueError, RecursionError):
            return None, ""
        return (calls, rest) if has_json and not (rest and self.closing) else (None, "")


def read_call(value: Any) -> FunctionCall:
    """From the JSON that a model wrote. Raises ValueError unless it is a whole call."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or value.keys() - {"name", "arguments", "parameters", "type"}:
        raise ValueError("It is not a call.")
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("It lacks a name or arguments.")
    return FunctionCall(name, _to_json(arguments).encode().decode())  # half a surrogate pair raises


def _to_json(value: Any) -> str:
    if isinstance(value, _Number):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(map(_to_json, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_to_json(k)}: {_to_json(v)}' for k, v in value.items())}}}"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


FORMATS = {
    # Also Qwen 2.5 and 3.
    "hermes": ToolFormat("<tool_call>", "</tool_call>", "arguments", False, r"<tool_call>\s*\{"),
    "llama3_json": ToolFormat("", "", "parameters", False, r'"parameters": *\{"probe": *7'),
    "smollm2": ToolFormat("<tool_call>", "</tool_call>", "arguments", True, r"<tool_call>\s*\["),
}

_TOOL = {
    "name": "listed_probe",
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer", "description": "N"}}},
}
_CALL = {"name": "called_probe", "arguments": {"probe": 7}}
_CALL_ID = "a1b2c3d4e"  # some templates insist on nine characters
_QUESTION = [{"role": "user", "content": "Hi"}]
_SYSTEM = {"role": "system", "content": "system probe"}
_HISTORY = [
    *_QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": _CALL_ID, "name": _CALL["name"], "content": "probe result"},
]


class TemplateSupport(NamedTuple):
    lists_tools: bool
    writes_system: bool
    writes_history: bool  # earlier calls, and their results
    format: ToolFormat | None


def probe_template(render: Callable[..., str], with_tools: bool) -> TemplateSupport:
    """Render a small conversation, and see what comes out. `render` takes messages and `tools`."""
    options = {"tools": [{"type": "function", "function": _TOOL}]} if with_tools else {}
    text = ""
    for messages in (_QUESTION, [_SYSTEM, *_QUESTION], _HISTORY):
        with suppress(ValueError):  # a template may refuse a role that it does not know
            text += render(messages, **options)
    shown = (each for each in FORMATS.values() if re.search(each.signature, text))
    writes_history = "called_probe" in text and "probe result" in text
    lists_tools, writes_system = "listed_probe" in text, "system probe" in text
    return TemplateSupport(lists_tools, writes_system, writes_history, next(shown, None))
