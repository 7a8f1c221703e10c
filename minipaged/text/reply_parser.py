"""Splitting a reply into reasoning, content and tool calls, as it streams.

Transformers' `ResponseParser` finds the tags, and holds back what may be the start of one. Its
final message keeps only the last stretch of content, so everything here is built from its events.

A call is handed out whole, once it is known to be valid. Text that only looks like one is content.
"""

import re
import uuid
from dataclasses import dataclass, field
from typing import Any

from minipaged.outputs import FunctionCall, ToolCall
from minipaged.text.reply_format import END_THINK, THINK, ReplyFormat, Thinking
from minipaged.text.tool_formats import ToolFormat, read_call

_OPEN_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+'
_VERBATIM = {"content_args": {"strip": False}}


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def parser_for(reply: ReplyFormat) -> "ReplyParser":
    return DeclaredParser(reply) if reply.response_template else ReplyParser(reply)


class ReplyParser:
    """However the text is cut into pieces, the deltas add up to the same."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._reply = reply
        self._reasoning_parser = self._call_parser = None
        if reply.thinking is not Thinking.NONE:
            prefix = THINK if reply.thinking is Thinking.OPEN else ""
            self._reasoning_parser = _new_parser(_reasoning_template(reply), prefix)
        if reply.tool_format:
            self._call_parser = _new_parser(_call_template(reply.tool_format), "")
        self._delta = Delta()
        self._text, self._num_read = "", 0  # all that follows the reasoning
        self._held_space = ""  # it is dropped if only calls lie beyond it
        self._has_content = self._has_call = False

    def feed(self, text: str, is_last: bool) -> Delta:
        delta = self._delta = Delta()
        if self._reasoning_parser:
            chunks = [e for e in _events(self._reasoning_parser, text, is_last) if "text" in e]
            delta.reasoning = "".join(e["text"] for e in chunks if e["field"] == "reasoning")
            text = "".join(e["text"] for e in chunks if e["field"] == "content")
        self._text += text
        if self._call_parser:
            self._read_calls(text, is_last)
        if not self._call_parser:  # not an `else`: it may just have given up
            self._add_content(self._read_to(len(self._text)))
        if is_last and not self._has_call:
            delta.content += self._held_space
        return delta

    def _read_calls(self, text: str, is_last: bool) -> None:
        form = self._reply.tool_format
        assert form is not None
        for event in _events(self._call_parser, text, is_last):
            if event["field"] == "content" and "text" in event:
                self._add_content(self._read_to(self._num_read + len(event["text"])))
            elif event["field"] == "tool_calls" and "value" in event:
                end = self._num_read + len(form.opening) + len(event["value"])
                is_closed = form.closing and self._text.startswith(form.closing, end)
                written = self._read_to(end + len(form.closing) if is_closed else len(self._text))
                calls, after = form.read(written)
                self._add_content(after if self._add_calls(calls) else written)

    def _read_to(self, end: int) -> str:
        start, self._num_read = self._num_read, end
        return self._text[start:end]

    def _add_content(self, text: str) -> None:
        if self._reply.offer:
            text = self._held_space + text
            text = text.lstrip() if self._has_call and not self._has_content else text
            self._held_space = text[len(text.rstrip()) :]
            text = text.rstrip()
        self._delta.content += text
        if text:
            self._has_content = True

    def _add_calls(self, calls: list[FunctionCall] | None) -> bool:
        """All or none. An empty list is how SmolLM2 says that it needs no tool."""
        offer = self._reply.offer
        if offer is None or calls is None:
            return False
        form = self._reply.tool_format
        if self._reply.has_constrained_answer and form and not self._text.startswith(form.opening):
            return False  # it is inside the answer
        if not {call.name for call in calls} <= {tool.name for tool in offer.allowed}:
            return False
        for call in calls:
            if offer.is_parallel or not self._has_call:
                self._delta.tool_calls.append(ToolCall(f"call_{uuid.uuid4().hex[:24]}", call))
            self._has_call = True
        return True


class DeclaredParser(ReplyParser):
    """By the tokenizer's own `response_template`. From a broken call on, everything is content."""

    def __init__(self, reply: ReplyFormat) -> None:
        super().__init__(reply._replace(thinking=Thinking.NONE))
        self._call_parser = _new_parser(reply.response_template, reply.prompt)
        self._num_scanned = 0  # characters: those handed out, and those of an unfinished call

    def _read_calls(self, text: str, is_last: bool) -> None:
        """`ResponseParser.feed` returns no events if it raises, so it gets one tag at a time."""
        pieces = re.split(r"(?<=>)|(?=<)", text)
        try:
            for number, piece in enumerate(pieces, start=1):
                for event in _events(self._call_parser, piece, is_last and number == len(pieces)):
                    self._read_event(event)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._call_parser = None

    def _read_event(self, event: dict[str, Any]) -> None:
        text, name = event.get("text", ""), event["field"]
        if (found := self._text.find(text, self._num_scanned)) >= 0:
            self._num_scanned = found + len(text)
        if name == "content":
            self._add_content(text)
        elif name in ("reasoning", "reasoning_content", "thinking"):
            self._delta.reasoning += text
        elif name != "tool_calls" or "value" not in event:
            return
        else:
            values = event["value"] if isinstance(event["value"], list) else [event["value"]]
            if not self._add_calls(list(map(read_call, values))):
                raise ValueError("It calls a tool that was not offered.")
        self._num_read = self._num_scanned


def _new_parser(template: Any, prefix: str) -> Any:
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser(template, prefix=prefix)


def _events(parser: Any, text: str, is_last: bool) -> list[dict[str, Any]]:
    return parser.feed(text) + (parser.finalize()[1] if is_last else [])


def _reasoning_template(reply: ReplyFormat) -> dict[str, Any]:
    # White space beyond what the grammar writes around the tags belongs to a constrained answer.
    before, after = ("", r"\n?\n?") if reply.has_constrained_answer else (r"\s*", r"\s*")
    tags = {"open_pattern": rf"\A{before}{THINK}\s*", "close_pattern": rf"\s*{END_THINK}{after}"}
    return {"start_anchor_pattern": r"\A", "fields": {"reasoning": tags, "content": _VERBATIM}}


def _call_template(form: ToolFormat) -> dict[str, Any]:
    tags = {"open_pattern": r"\A\s*(?:<\|python_tag\|>\s*)?\{"}
    if form.opening:
        # A whole JSON string is skipped, and an unfinished one is held: a tag in it closes nothing.
        strings = rf'{_OPEN_STRING}"(*SKIP)(*FAIL)|{_OPEN_STRING}\\?\Z'
        tags = {"open": form.opening, "close_pattern": f"{strings}|{form.closing}"}
    fields = {"tool_calls": {**tags, **_VERBATIM, "repeats": True}, "content": _VERBATIM}
    return {"start_anchor_pattern": r"\A", "fields": fields}
