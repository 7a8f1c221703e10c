"""The tools that a conversation offers, and the calls in its history, in OpenAI's shapes."""

import dataclasses
import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from minipaged import checks
from minipaged.outputs import ToolCall

MOST_TOOLS = 256
LONGEST_TOOLS = 500_000  # characters, of all of them as JSON
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    schema: dict[str, Any]  # of its arguments
    is_strict: bool
    definition: dict[str, Any]  # what the chat template shows


class ToolOffer(NamedTuple):
    tools: list[Tool]  # the prompt lists all of these
    allowed: list[Tool]  # the reply may call these
    is_forced: bool  # the reply must be a call
    is_parallel: bool  # it may hold several


def read_offer(tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> ToolOffer | None:
    """None if the reply may call nothing."""
    checks.flag("parallel_tool_calls", parallel_tool_calls)
    offered = _read_tools(tools)
    by_name = {tool.name: tool for tool in offered}
    match tool_choice:
        case "none":
            return None
        case "auto" | None:
            return ToolOffer(offered, offered, False, parallel_tool_calls) if offered else None
        case "required" if offered:
            return ToolOffer(offered, offered, True, parallel_tool_calls)
        case "required":
            raise ValueError('tool_choice is "required", but there are no tools.')
        case str(name) | {"type": "function", "function": {"name": str(name)}} if name in by_name:
            return ToolOffer(offered, [by_name[name]], True, False)
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(chosen)}}:
            checks.one_of("The mode of allowed_tools", mode, ["auto", "required"])
            names = [tool.name for tool in _read_tools(chosen)]
            if not names or not by_name.keys() >= set(names):
                checks.reject("allowed_tools", "one or more of the tools", names)
            allowed = [by_name[name] for name in names]
            return ToolOffer(offered, allowed, mode == "required", parallel_tool_calls)
    checks.reject("tool_choice", '"auto", "none", "required" or one of the tools', tool_choice)


def _read_tools(tools: Any) -> list[Tool]:
    if not isinstance(tools, list | tuple | None):
        checks.reject("tools", "a list", tools)
    checks.integer("The number of tools", len(tools or ()), 0, MOST_TOOLS)
    read = [_read_tool(f"tools[{index}]", tool) for index, tool in enumerate(tools or ())]
    with checks.explain_failure("The tools are not JSON"):
        text = json.dumps([tool.definition for tool in read], ensure_ascii=False, allow_nan=False)
    checks.integer("The number of characters in the tools", len(text), 0, LONGEST_TOOLS)
    names = [tool.name for tool in read]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two tools are called {name!r}.")
    return read


def _read_tool(where: str, tool: Any) -> Tool:
    if inspect.isroutine(tool):
        from transformers.utils import get_json_schema

        with checks.explain_failure(f"{where} needs type hints and a docstring with Args"):
            tool = get_json_schema(tool)
        # A Python function raises on an argument that it does not have.
        tool["function"]["parameters"]["additionalProperties"] = False
    if isinstance(tool, Mapping):
        checks.one_of(f"{where}.type", tool.get("type"), ["function"])
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        checks.reject(where, 'a dict such as {"type": "function", "function": {"name": ...}}', tool)
    function = {key: value for key, value in tool["function"].items() if value is not None}
    name, is_strict = function.get("name"), function.pop("strict", tool.get("strict") or False)
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name):
        checks.reject(f"{where}.function.name", "1 to 128 letters, digits or _.:/-", name)
    checks.flag(f"{where}.function.strict", is_strict)
    schema = function.get("parameters", {})
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        checks.reject(f"{where}.function.parameters", "the JSON schema of an object", schema)
    schema = {**schema, "type": "object"} if schema else NO_ARGUMENTS
    return Tool(name, schema, is_strict, {"type": "function", "function": function})


def read_past_calls(calls: Any) -> list[dict[str, Any]]:
    """A message's `tool_calls` as chat templates want them: with the arguments as a dict."""
    if not isinstance(calls, list | tuple):
        checks.reject("A message's tool_calls", "a list", calls)
    return list(map(_read_past_call, calls))


def _read_past_call(call: Any) -> dict[str, Any]:
    call = dataclasses.asdict(call) if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        checks.reject("A tool call", 'a dict such as {"function": {"name": ...}}', call)
    name, arguments = function["name"], function.get("arguments") or {}
    with checks.explain_failure(f"The arguments of the call to {name[:128]!r} are not JSON"):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    fields = {"name": name, "arguments": _as_object(text)}
    return {**call, **fields} if function is call else {**call, "function": fields}


def _as_object(arguments: str) -> dict[str, Any]:
    """OpenAI takes any text here, and an agent sends back the broken call that another wrote."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(arguments), dict):
            return value
    return {"arguments": arguments}
