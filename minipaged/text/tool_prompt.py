"""Tools for a chat template that ignores them, as SmolLM2's does.

They become ordinary messages, which any template can write: the tools go in the system prompt, a
call is the assistant's text, and its result is the user's.
"""

import json
from itertools import groupby
from typing import Any

from minipaged.text.tool_formats import ToolFormat

INSTRUCTIONS = """\
You can call functions to answer the user's question. These are the tools that you have:
<tools>{tools}</tools>

To make one or more calls, reply in exactly this format, with no other text:
{example}"""

RESULTS = """\
{results}

Use this to answer my question, in a plain sentence."""


def with_tools_listed(
    messages: list[dict[str, Any]], definitions: list[dict[str, Any]], tool_format: ToolFormat
) -> list[dict[str, Any]]:
    first, *rest = messages
    if first["role"] != "system":
        first, rest = {"role": "system", "content": ""}, messages
    if tool_format.listing_key:
        functions = [definition["function"] for definition in definitions]
        return [first | {tool_format.listing_key: json.dumps(functions, ensure_ascii=False)}, *rest]
    listing = INSTRUCTIONS.format(
        tools=json.dumps(list(map(_with_type_first, definitions)), ensure_ascii=False),
        example=tool_format.write([("function_name", {"argument_name": "value"})]),
    )
    content = f"{first['content']}\n\n{listing}" if first["content"] else listing
    return [first | {"content": content}, *rest]


def _with_type_first(definition: dict[str, Any]) -> dict[str, Any]:
    """pydantic's schemas begin with "properties", which SmolLM2 then takes for an argument."""
    function = definition["function"]
    if parameters := function.get("parameters"):
        function = function | {"parameters": {"type": "object", **parameters}}
    return definition | {"function": function}


def with_history_as_text(
    messages: list[dict[str, Any]], tool_format: ToolFormat
) -> list[dict[str, Any]]:
    rewritten = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:  # one turn for all of them, since many templates want roles to alternate
            results = "\n".join(f"<tool_response>{m['content']}</tool_response>" for m in run)
            rewritten.append({"role": "user", "content": RESULTS.format(results=results)})
        else:
            rewritten += [with_calls_as_text(message, tool_format) for message in run]
    return rewritten


def with_calls_as_text(message: dict[str, Any], tool_format: ToolFormat) -> dict[str, Any]:
    message = dict(message)
    if calls := [call.get("function", call) for call in message.pop("tool_calls", ())]:
        written = tool_format.write([(call["name"], call["arguments"]) for call in calls])
        message["content"] = f"{message['content']}\n{written}".lstrip()
    return message
