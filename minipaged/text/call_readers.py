"""Reading what a model wrote between the tags of a tool call.

A reader takes that text and each tool's schema, and returns the calls and any text after them. It
raises ValueError unless every call is whole, so that no argument is ever dropped or guessed.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from minipaged.outputs import FunctionCall
from minipaged.text.argument_types import ArgumentTypes

PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call
GEMMA_QUOTE = '<|"|>'

Schemas = Mapping[str, dict[str, Any]]  # by the tool's name
Reader = Callable[[str, Schemas], tuple[list[FunctionCall], str]]


class _Number(NamedTuple):
    """As the model wrote it. A float would round a long number, and overflow on 1e999."""

    text: str


DECODER = json.JSONDecoder(strict=False, parse_float=_Number, parse_int=_Number)
_JSON_TYPES = {
    dict: "object",
    list: "array",
    bool: "boolean",
    type(None): "null",
    _Number: "number",
}
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them

_NAME = r"([\w.:/-]+)"
_BETWEEN_JSON = re.compile(r"\s*;?\s*")
_MISTRAL_HEAD = re.compile(rf"\s*(?:\[TOOL_CALLS\]\s*)?{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_GEMMA_WORD = re.compile(
    r'<\|"\|>(?P<gemma>.*?)<\|"\|>'  # a string
    r'|(?P<json>"(?:[^"\\]|\\.)*+")'  # one in JSON's notation
    r"|(?P<bare>[^{}\[\],:<\s][^{}\[\],:<]*)(?P<colon>:?)",  # a key, or a constant
    re.DOTALL,
)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def read_json(text: str, schemas: Schemas) -> tuple[list[FunctionCall], str]:
    """`{"name": "roll", "arguments": {"sides": 6}}`, several of those, or an array of them."""
    text = text.lstrip().removeprefix(PYTHON_TAG).lstrip()
    if not text.startswith(("{", "[")):
        raise ValueError("It is not JSON.")
    calls: list[FunctionCall] = []
    end = 0
    while text.startswith(("{", "["), end):
        value, end = DECODER.raw_decode(text, end)
        calls += map(read_call, value if isinstance(value, list) else [value])
        end = _match(_BETWEEN_JSON, text, end).end()
    return calls, text[end:]


def read_mistral(text: str, schemas: Schemas) -> tuple[list[FunctionCall], str]:
    """`roll[ARGS]{"sides": 6}`, and `[TOOL_CALLS]` before each further call."""
    calls: list[FunctionCall] = []
    end = 0
    while not calls or text.startswith("[TOOL_CALLS]", end):
        head = _match(_MISTRAL_HEAD, text, end)
        arguments, end = DECODER.raw_decode(text, head.end())
        calls.append(_call(head[1], arguments))
        end = _match(_BETWEEN_JSON, text, end).end()
    return calls, text[end:]


def read_gemma(text: str, schemas: Schemas) -> tuple[list[FunctionCall], str]:
    """`call:weather{city:<|"|>Oslo<|"|>,days:2}`"""

    def as_json(word: re.Match[str]) -> str:
        if word["gemma"] is not None:
            return json.dumps(word["gemma"])
        if word["json"]:
            return word["json"]
        bare, colon = word["bare"].strip(), word["colon"]
        return f"{json.dumps(bare)}:" if colon else PYTHON_CONSTANTS.get(bare, bare)

    name, arguments = _match(re.compile(rf"\s*call:{_NAME}(.*)", re.DOTALL), text).groups()
    with suppress(ValueError):
        return [_call(name, DECODER.decode(arguments))], ""
    return [_call(name, DECODER.decode(_GEMMA_WORD.sub(as_json, arguments)))], ""


def read_xml(text: str, schemas: Schemas) -> tuple[list[FunctionCall], str]:
    """`<function=roll><parameter=sides>6</parameter></function>`, with newlines around a value."""
    whole = re.compile(rf"\s*<function={_NAME}>(.*)</function>\s*\Z", re.DOTALL)
    name, body = _match(whole, text).groups()
    body = body.strip()
    if body.startswith("{"):
        return [_call(name, DECODER.decode(body))], ""
    types, arguments, end = ArgumentTypes(schemas.get(name, {})), {}, 0
    while end < len(body):
        parameter = _match(_XML_PARAMETER, body, end)
        key, value = parameter.groups()
        if key in arguments or "<parameter=" in value:
            raise ValueError("A parameter is repeated, or is not closed.")
        arguments[key], end = _cast(value, types.of(key)), parameter.end()
    return [_call(name, arguments)], ""


def _cast(text: str, types: list[str]) -> Any:
    """XML writes 2 and "2" alike, so the tool's schema must say which was meant."""
    with suppress(ValueError):
        value = DECODER.decode(PYTHON_CONSTANTS.get(text.strip(), text))
        kind = _JSON_TYPES.get(type(value))
        if kind in types or (kind == "number" and "integer" in types):
            return value
    return text


def read_call(value: Any) -> FunctionCall:
    """From a JSON object that holds the name and the arguments."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    known = {"name", "arguments", "parameters", "type", "id"}
    if (
        not isinstance(value, dict)
        or value.keys() - known
        or {"arguments", "parameters"} <= value.keys()
    ):
        raise ValueError("It is not a call.")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    return _call(value.get("name"), arguments)


def _call(name: Any, arguments: Any) -> FunctionCall:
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


def _match(pattern: re.Pattern[str], text: str, start: int = 0) -> re.Match[str]:
    if (match := pattern.match(text, start)) is None:
        raise ValueError("It is not a call.")
    return match
