"""Splitting a reply into reasoning, content and tool calls, as it streams.

Transformers' `ResponseParser` finds the reasoning, and holds back what may be the start of a tag.
Its final message keeps only the last stretch of content, so we build ours from its events.

Calls are handed out at the end, once they are known to be valid. Text that only looks like one is
content.
"""

import re
import uuid
from dataclasses import dataclass, field
from typing import Any

from minipaged.outputs import FunctionCall, ToolCall
from minipaged.text.argument_types import ArgumentTypes
from minipaged.text.call_readers import read_call
from minipaged.text.call_splitter import CallSplitter, Piece
from minipaged.text.reasoning import Thinking
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.tools import Tool

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # of a `response_template`
_SPACE = r"\s{0,16}"  # what may be part of a tag is held, and scanned again with each piece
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
        self._schemas = (
            {tool.name: tool.schema for tool in reply.offer.allowed} if reply.offer else {}
        )
        self._reasoning_parser = self._splitter = None
        if reply.thinking is not Thinking.NONE:
            prefix = reply.think_tags.opening if reply.thinking is Thinking.OPEN else ""
            self._reasoning_parser = _new_parser(_reasoning_template(reply), prefix)
        if reply.tool_format:
            self._splitter = CallSplitter(reply.tool_format, not reply.has_constrained_answer)
        self._delta = Delta()
        self._held_space = ""  # it is dropped if only calls lie beyond it
        self._calls: list[ToolCall] = []
        self._has_content = self._has_call = False

    def feed(self, text: str, finish_reason: str | None) -> Delta:
        """`finish_reason` comes with the last piece, and so do the calls."""
        delta = self._delta = Delta()
        self._read(text, is_last=finish_reason is not None)
        if finish_reason and not self._has_call:
            delta.content += self._held_space
        # Only a reply that ends with "stop" has been checked against its tools' schemas.
        if finish_reason == "stop" or (finish_reason and not self._reply.is_constrained):
            delta.tool_calls = self._calls
        return delta

    def _read(self, text: str, is_last: bool) -> None:
        if self._reasoning_parser:
            chunks = [e for e in _events(self._reasoning_parser, text, is_last) if "text" in e]
            self._delta.reasoning = "".join(e["text"] for e in chunks if e["field"] == "reasoning")
            text = "".join(e["text"] for e in chunks if e["field"] != "reasoning")
        pieces = self._splitter.feed(text, is_last) if self._splitter else [Piece(text, False)]
        for piece in pieces:
            self._add_content(self._take_calls(piece.text) if piece.is_call else piece.text)

    def _take_calls(self, written: str) -> str:
        """Returns what is left as content: all of it, if it is not valid."""
        form = self._reply.tool_format
        assert form is not None
        body = written.removeprefix(form.opening).removesuffix(form.closing)
        try:
            calls, after = form.reader(body, self._schemas)
        except (ValueError, RecursionError):
            return written
        if not (calls or form.opening):  # with no tags, [] is an answer
            return written
        is_valid = not (after and form.closing) and self._add_calls(calls)
        return after if is_valid else written

    def _add_content(self, text: str) -> None:
        if self._reply.offer and not text.strip():
            self._held_space += text
            return
        if self._reply.offer:
            text = self._held_space + text
            text = text.lstrip() if self._has_call and not self._has_content else text
            self._held_space = text[len(text.rstrip()) :]
            text = text.rstrip()
        self._delta.content += text
        if text:
            self._has_content = True

    def _add_calls(self, calls: list[FunctionCall]) -> bool:
        """All or none. An empty list is how SmolLM2 says that it needs no tool."""
        offer = self._reply.offer
        if offer is None or not all(call.name in self._schemas for call in calls):
            return False
        for call in calls:
            if offer.is_parallel or not self._has_call:
                self._calls.append(ToolCall(f"call_{uuid.uuid4().hex[:24]}", call))
            self._has_call = True
        return True


class DeclaredParser(ReplyParser):
    """By the tokenizer's own `response_template`. From a broken call on, everything is content."""

    def __init__(self, reply: ReplyFormat) -> None:
        super().__init__(reply._replace(thinking=Thinking.NONE))
        tools = list(map(_with_plain_types, reply.offer.allowed)) if reply.offer else None
        self._parser = _new_parser(reply.response_template, reply.prompt, tools)
        self._text = ""
        self._num_read = 0  # characters that have been handed out
        self._num_scanned = 0  # those, and those of an unfinished call

    def _read(self, text: str, is_last: bool) -> None:
        self._text += text
        # `ResponseParser.feed` returns no events if it raises, so it gets one tag at a time.
        pieces = re.split(r"(?<=>)|(?=<)", text) if self._parser else []
        try:
            for number, piece in enumerate(pieces, start=1):
                for event in _events(self._parser, piece, is_last and number == len(pieces)):
                    self._read_event(event)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None
        if self._parser is None:
            self._add_content(self._text[self._num_read :])
            self._num_read = len(self._text)

    def _read_event(self, event: dict[str, Any]) -> None:
        text, name = event.get("text", ""), event["field"]
        if (found := self._text.find(text, self._num_scanned)) >= 0:
            self._num_scanned = found + len(text)
        if name == "content":
            self._add_content(text)
        elif name in REASONING_FIELDS:
            self._delta.reasoning += text
        elif name != "tool_calls" or "value" not in event:
            return
        else:
            values = event["value"] if isinstance(event["value"], list) else [event["value"]]
            if not self._add_calls(list(map(read_call, values))):
                raise ValueError("It calls a tool that was not offered.")
        self._num_read = self._num_scanned


def _with_plain_types(tool: Tool) -> dict[str, Any]:
    """`ResponseParser` casts arguments by their `type`, and follows no reference."""
    types = ArgumentTypes(tool.schema)
    properties = {name: {"type": types.of(name)} for name in types.names()}
    return {"name": tool.name, "parameters": {"properties": properties}}


def _new_parser(template: Any, prefix: str, tools: Any = None) -> Any:
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser(template, prefix=prefix, tools=tools)


def _events(parser: Any, text: str, is_last: bool) -> list[dict[str, Any]]:
    return parser.feed(text) + (parser.finalize()[1] if is_last else [])


def _reasoning_template(reply: ReplyFormat) -> dict[str, Any]:
    tags = reply.think_tags
    before = after = _SPACE
    if reply.has_constrained_answer:  # space beyond what the grammar writes belongs to the answer
        before, after = "", "".join(f"{character}?" for character in tags.gap)
    reasoning = {
        "open_pattern": rf"\A{before}{re.escape(tags.opening)}{_SPACE}",
        "close_pattern": rf"{_SPACE}{re.escape(tags.closing)}{after}",
    }
    fields: dict[str, Any] = {"reasoning": reasoning, "content": _VERBATIM}
    if tags.around_answer and not reply.is_constrained:
        opening, closing = tags.around_answer
        fields["answer"] = {
            "open_pattern": rf"(?<=\A|{tags.closing}{_SPACE}){opening}",
            "close_pattern": rf"{closing}{_SPACE}\Z",
        }
    return {"start_anchor_pattern": r"\A", "fields": fields}
