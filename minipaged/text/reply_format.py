"""What a chat model's reply may hold.

`reply_grammar.py` enforces a `ReplyFormat`, and `reply_parser.py` reads a reply by it.
"""

from typing import Any, NamedTuple

from minipaged.text.reasoning import THINK, Thinking, ThinkTags
from minipaged.text.tool_formats import ToolFormat
from minipaged.text.tools import ToolOffer


class ReplyFormat(NamedTuple):
    offer: ToolOffer | None
    has_constrained_answer: bool
    thinking: Thinking = Thinking.NONE
    tool_format: ToolFormat | None = None
    think_tags: ThinkTags = THINK
    # In place of those three: the tokenizer's `response_template`, and the prompt that it needs.
    response_template: dict[str, Any] | None = None
    prompt: str = ""

    @property
    def is_constrained(self) -> bool:
        if self.offer and (self.offer.is_forced or any(t.is_strict for t in self.offer.allowed)):
            return True
        return self.has_constrained_answer

    @property
    def is_plain(self) -> bool:
        """All of its text is content."""
        return self.offer is None and self.thinking is Thinking.NONE and not self.response_template

    @property
    def markup(self) -> str:
        """The tags that the parser looks for, so decoding must not leave them out."""
        tags = []
        if self.thinking is not Thinking.NONE:
            think = self.think_tags
            tags += [think.opening, think.closing, *(think.around_answer or ())]
        if form := self.tool_format:
            tags += [form.opening, form.closing, form.head, *form.quotes]
        return " ".join(tags)
