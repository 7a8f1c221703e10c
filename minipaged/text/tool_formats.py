"""How model families write a tool call."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from minipaged.text import call_readers, python_calls
from minipaged.text.call_readers import GEMMA_QUOTE, PYTHON_TAG, Reader

NAME = "NAME"  # stands for the tool's name, in a format's `head`


class Parsers(NamedTuple):
    """The engine's options `tool_call_parser` and `reasoning_parser`."""

    tool_call: str | None = None
    reasoning: str | None = None


class ToolFormat(NamedTuple):
    """A call is `opening`, `head`, its arguments as JSON, `tail` and `closing`.

    That is what a grammar enforces. Some families have a notation of their own, which we read too.
    """

    signature: str  # a pattern that a chat template for this format writes
    opening: str  # with none, the whole reply is the call
    closing: str  # with none, the calls run to the end of the reply
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    separator: str = "\n"  # between one call's `closing` and the next one's `opening`
    is_array: bool = False  # one pair of tags holds all the calls, as an array
    joiner: str = ""  # or it holds them all with only this between them
    reader: Reader = call_readers.read_json
    quotes: Mapping[str, str] = {'"': '"'}  # between these, `closing` is only text
    listing_key: str = ""  # the template finds the tools under this key of the system message
    write_call: Callable[[str, Any], str] | None = None  # in the family's own notation
    has_tool_role: bool = False  # a template that drops calls still knows their results

    @property
    def starts(self) -> list[str]:
        """What a call may begin with."""
        return [self.opening] if self.opening else ["[" if self.is_array else "{", PYTHON_TAG]

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """From (name, arguments)."""
        bodies = [(self.write_call or self._with_json)(*call) for call in calls]
        if self.is_array:
            return f"{self.opening}[{', '.join(bodies)}]{self.closing}"
        if self.joiner:
            return self.opening + self.joiner.join(bodies) + self.closing
        return self.separator.join(self.opening + body + self.closing for body in bodies)

    def _with_json(self, name: str, arguments: Any) -> str:
        return self.head.replace(NAME, name) + json.dumps(arguments, ensure_ascii=False) + self.tail


# A schema's grammar writes JSON, which Python takes as keyword arguments after **.
_in_python = partial(
    ToolFormat,
    head="NAME(**",
    tail=")",
    reader=python_calls.read_python,
    quotes=python_calls.QUOTES,
    write_call=python_calls.write_call,
)

# By the names that the option `tool_call_parser` takes.
FORMATS = {
    # Also Qwen 2.5 and 3, and Granite 4.
    "hermes": ToolFormat(
        r"<tool_call>\s*\{",
        "<tool_call>",
        "</tool_call>",
        head='\n{"name": "NAME", "arguments": ',
        tail="}\n",
    ),
    "llama3_json": ToolFormat(
        r'"name": *"\w+",\s*"parameters": *\{"probe"',
        "",
        "",
        head='{"name": "NAME", "parameters": ',
    ),
    "smollm2": ToolFormat(r"<tool_call>\s*\[", "<tool_call>", "</tool_call>", is_array=True),
    # Also Qwen 3.5 and LFM3.
    "qwen3_coder": ToolFormat(
        r"<tool_call>\s*<function=",
        "<tool_call>",
        "</tool_call>",
        head="\n<function=NAME>\n",
        tail="\n</function>\n",
        reader=call_readers.read_xml,
        quotes={'"': '"', "<parameter=": "</parameter>"},
    ),
    "gemma4": ToolFormat(
        r"<\|tool_call>call:",
        "<|tool_call>",
        "<tool_call|>",
        head="call:NAME",
        tail="",
        separator="",
        reader=call_readers.read_gemma,
        quotes={'"': '"', GEMMA_QUOTE: GEMMA_QUOTE},
    ),
    "mistral": ToolFormat(
        r"\[ARGS\]",
        "[TOOL_CALLS]",
        "",
        head="NAME[ARGS]",
        tail="",
        separator="",
        reader=call_readers.read_mistral,
    ),
    # Also Mistral 7B v0.3.
    "mistral_nemo": ToolFormat(r"\[TOOL_CALLS\] ?\[", "[TOOL_CALLS]", "", is_array=True),
    "phi4_mini": ToolFormat(
        r"<\|/tool\|>", "<|tool_call|>", "<|/tool_call|>", is_array=True, listing_key="tools"
    ),
    "granite": ToolFormat(r"<\|tool_call\|>", "<|tool_call|>", "", is_array=True),
    # Also LFM2.5. The first templates write no calls, and are known by how they list the tools.
    "lfm2": _in_python(
        r"<\|tool_call_start\|>\[\w+\(|List of tools: (<\|tool_list_start\|>)?\[",
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        is_array=True,
        has_tool_role=True,
    ),
    "olmo3": _in_python(
        r"<function_calls>\s*\w+\(", "<function_calls>", "</function_calls>", joiner="\n"
    ),
    "pythonic": _in_python(r"\[\w+\(probe=", "", "", is_array=True),
}
