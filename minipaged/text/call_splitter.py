"""Cutting a streamed reply into text and calls. Each character is looked at once."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from minipaged.text.tool_formats import ToolFormat


class Piece(NamedTuple):
    text: str
    is_call: bool  # then `text` is all of it, with its tags


class CallSplitter:
    def __init__(self, form: ToolFormat, may_follow_text: bool) -> None:
        """Unless a call `may_follow_text`, a reply that begins otherwise is all text."""
        self._form = form
        self._openings = form.starts
        self._may_follow_text = may_follow_text and bool(form.opening)
        self._held = ""  # it may be the start of a tag
        self._call: list[str] | None = None  # the pieces of an open call
        self._end_quote: str | None = None  # what ends the string that we are in

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        text, start = self._held + text, 0
        while True:
            tags = self._awaited_tags()
            end = len(text) if is_last else _start_of_unfinished_tag(text, start, tags)
            found = re.compile("|".join(map(re.escape, tags)) or "(?!)").search(text, start)
            if found is None or found.start() >= end:
                break
            yield from self._take_text(text[start : found.start()])
            yield from self._take_tag(found[0])
            start = found.end()
        yield from self._take_text(text[start:end])
        self._held = text[end:]
        if is_last and self._call is not None:
            yield Piece("".join(self._call), True)

    def _awaited_tags(self) -> list[str]:
        if self._call is None:
            return self._openings
        if self._end_quote and (mark := self._end_quote[0]) in "\"'":
            return ["\\\\", f"\\{mark}", self._end_quote]  # an escaped quote ends nothing
        if self._end_quote:
            return [self._end_quote]
        return [self._form.closing, *self._form.quotes] if self._form.closing else []

    def _take_text(self, text: str) -> Iterator[Piece]:
        if self._call is not None:
            self._call.append(text)
        elif text:
            may_precede_call = "" if self._form.opening else " \t\r\n"
            if not self._may_follow_text and text.strip(may_precede_call):
                self._openings = []
            yield Piece(text, False)

    def _take_tag(self, tag: str) -> Iterator[Piece]:
        if self._call is None:
            if tag in self._openings:
                self._call, self._may_follow_text = [tag], True
            else:
                yield Piece(tag, False)
            return
        self._call.append(tag)
        if self._end_quote:
            self._end_quote = None if tag == self._end_quote else self._end_quote
        elif tag == self._form.closing:
            yield Piece("".join(self._call), True)
            self._call = None
        else:
            self._end_quote = self._form.quotes[tag]


def _start_of_unfinished_tag(text: str, start: int, tags: list[str]) -> int:
    longest = max(map(len, tags), default=0)
    for position in range(max(start, len(text) - longest + 1), len(text)):
        ending = text[position:]
        if any(tag.startswith(ending) and tag != ending for tag in tags):
            return position
    return len(text)
