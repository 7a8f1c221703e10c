"""The Lark grammar of a whole reply: any reasoning, and then tool calls or an answer."""

import json
import re
from collections.abc import Mapping

from minipaged.text.call_readers import PYTHON_TAG
from minipaged.text.reasoning import Thinking
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.tool_formats import NAME, ToolFormat
from minipaged.text.tools import ToolOffer

TERMINALS = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/"]


def reply_grammar(
    reply: ReplyFormat,
    answer: str | None,
    arguments: Mapping[str, str],
    added_tokens: Mapping[str, int],
) -> str:
    """`answer` is a grammar, or None for any text. `arguments` has a rule for each tool's name."""
    tags, think = _Tags(added_tokens), reply.think_tags
    rules, bodies = list(TERMINALS), []
    if answer is not None:
        rules.append(f"answer: %lark {{\n{answer}\n}}")
        bodies.append("answer")
    if reply.offer and reply.tool_format:
        rules += _call_rules(reply.offer, reply.tool_format, arguments, tags, think.opening)
        if reply.offer.is_forced:
            bodies = ["calls"]
        else:
            bodies.append("calls" if answer is not None else "text_and_calls")

    rules.append(f"body: {' | '.join(bodies)}")
    if reply.thinking is Thinking.NONE:
        return "\n".join(["start: body", *rules])
    rules += tags.text_until("thought", think.closing)
    rules.append(f"after_thought: {tags.exactly(think.gap)} body")
    if reply.thinking is Thinking.OPEN:
        return "\n".join(["start: thought after_thought", *rules])
    return "\n".join([f"start: {tags.exactly(think.opening)} thought after_thought | body", *rules])


def _call_rules(
    offer: ToolOffer, form: ToolFormat, arguments: Mapping[str, str], tags: "_Tags", think: str
) -> list[str]:
    """`calls` has nothing else. `text_and_calls` is free text, until it opens a call."""
    rules = [f"call: {' | '.join(f'call_{i}' for i in range(len(offer.allowed)))}"]
    for i, tool in enumerate(offer.allowed):
        head, tail = tags.exactly(form.head.replace(NAME, tool.name)), tags.exactly(form.tail)
        rules += [
            f"call_{i}: {head} arguments_{i} {tail}",
            f"arguments_{i}: {arguments[tool.name]}",
        ]
    joiner = '"," SPACE?' if form.is_array else tags.exactly(form.joiner)
    inside = f"call ({joiner} call)*" if joiner and offer.is_parallel else "call"
    if form.is_array:
        inside = f'"[" SPACE? {inside} SPACE? "]"'
    if not form.opening:  # so a reply that starts with a bracket is a call
        rules.append(f"calls: {tags.optional_token(PYTHON_TAG)} {inside}")
        starts = "|".join(map(re.escape, [*form.starts, think]))  # the parser heeds these
        return [*rules, "text_and_calls: calls | FREE", rf"FREE: TEXT & ~/\s*({starts})(?s:.*)/"]

    opening, closing = tags.exactly(form.opening), tags.exactly(form.closing)
    more = ""
    if offer.is_parallel and not joiner:
        separator = tags.exactly(form.separator)
        blank_line = f"{separator}?" if separator else ""  # as LFM3 leaves
        more = f"({separator} {blank_line} {opening} after_opening)*"
    no_call = f'| "[]" {closing}' if form.is_array else ""  # how SmolLM2 declines
    if not form.closing:  # no text can follow a call
        free = f"TEXT | text_and_call {more}"
    else:
        free = "text_and_call* TEXT" if offer.is_parallel else "TEXT | text_and_call"
    return [
        *rules,
        f"after_opening: {inside} {closing}",
        f"calls: {opening} after_opening {more}",
        *tags.text_until("text_and_opening", form.opening),
        f"text_and_call: text_and_opening (after_opening {no_call})",
        f"text_and_calls: {free}",
    ]


class _Tags:
    """llguidance treats a tag that has a token of its own as that token, and never as text."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens

    def exactly(self, text: str) -> str:
        """Nothing, for an empty text."""
        tags = re.findall(r"<[^<>]+>|\[/?\w+\]", text)
        tokens = [tag for tag in tags if tag in self._added_tokens]
        if not tokens:
            return json.dumps(text, ensure_ascii=False) if text else ""
        before, tag, after = text.partition(tokens[0])
        return f"{self.exactly(before)} <[{self._added_tokens[tag]}]> {self.exactly(after)}"

    def optional_token(self, tag: str) -> str:
        return f"({self.exactly(tag)})?" if tag in self._added_tokens else ""

    def text_until(self, name: str, tag: str) -> list[str]:
        """Rules for any text and then the tag. The parser also heeds a tag that is spelled out."""
        as_token = f" | TEXT {self.exactly(tag)}" if tag in self._added_tokens else ""
        return [f"{name}: {name}_spelled{as_token}", f'{name}_spelled[lazy]: TEXT "{tag}"']
