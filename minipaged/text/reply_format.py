"""What a chat model's reply may hold, given its prompt.

`reply_grammar.py` enforces a `ReplyFormat`, and `reply_parser.py` reads a reply by it.
"""

from collections.abc import Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from minipaged.text.chat import Conversation, read_conversation, render
from minipaged.text.tokenizer import Tokenizer
from minipaged.text.tool_formats import FORMATS, Parsers, ToolFormat, probe_template
from minipaged.text.tool_prompt import with_history_as_text, with_tools_listed
from minipaged.text.tools import ToolOffer

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    NONE = auto()
    OPTIONAL = auto()  # the reply may begin with <think>
    OPEN = auto()  # the prompt has written <think>, so the reply begins with reasoning


class ReplyFormat(NamedTuple):
    offer: ToolOffer | None
    has_constrained_answer: bool
    thinking: Thinking = Thinking.NONE
    tool_format: ToolFormat | None = None
    # In place of `tool_format`: the tokenizer's `response_template`, and the prompt that it needs.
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
        return self.offer is None and self.thinking is Thinking.NONE

    def has_special_tags(self, tokenizer: Tokenizer) -> bool:
        """Whether the parser needs tokens that decoding would leave out."""
        if self.is_plain:
            return False
        if self.response_template:
            return True
        tags = {THINK, END_THINK, self.tool_format and self.tool_format.opening}
        added = tokenizer.added_tokens_decoder.values()
        return any(token.special and token.content in tags for token in added)


def write_turn(
    tokenizer: Tokenizer,
    parsers: Parsers,
    messages: Any,
    offer: ToolOffer | None,
    has_constrained_answer: bool,
    options: Mapping[str, Any],
) -> tuple[str, ReplyFormat]:
    """The prompt, and the format of the reply to it. `options` go to the chat template."""
    conversation, reply = read_conversation(messages), ReplyFormat(offer, has_constrained_answer)
    prefill = conversation[-1]["content"] if options.get("continue_final_message") else ""
    if offer or any("tool_calls" in message for message in conversation):
        prompt, reply = _write_with_tools(tokenizer, parsers, conversation, reply, options)
    else:
        prompt = render(tokenizer, conversation, **options)
    if not (offer or has_constrained_answer or parsers.reasoning):
        return prompt, reply

    thinking = _thinking_after(prompt, prefill)
    allows_free_text = not (has_constrained_answer or (offer and offer.is_forced))
    if thinking is Thinking.OPTIONAL and not allows_free_text and not parsers.reasoning:
        # A model that never learned to think would only wander off, if its grammar let it.
        template = str(options.get("chat_template") or tokenizer.chat_template)
        if THINK not in template and THINK not in tokenizer.get_added_vocab():
            thinking = Thinking.NONE
    return prompt, reply._replace(thinking=thinking)


def _write_with_tools(
    tokenizer: Tokenizer,
    parsers: Parsers,
    conversation: Conversation,
    reply: ReplyFormat,
    options: Mapping[str, Any],
) -> tuple[str, ReplyFormat]:
    """The template gets the tools if it shows them, in a format that we can read and enforce."""
    offer = reply.offer
    probing = {**options, "continue_final_message": False}
    support = probe_template(partial(render, tokenizer, **probing), with_tools=offer is not None)
    known_format = FORMATS.get(parsers.tool_call or "", support.format)
    is_call_or_answer = offer and not offer.is_forced and reply.has_constrained_answer
    if known_format and not known_format.opening and is_call_or_answer:
        known_format = None  # with no tags, both would begin with {
    tool_format = known_format or FORMATS["hermes" if support.lists_tools else "smollm2"]
    response_template = getattr(tokenizer, "response_template", None) or {}
    uses_response_template = "tool_calls" in response_template.get("fields", ()) and not (
        known_format or reply.is_constrained
    )
    template_lists_tools = support.lists_tools and bool(known_format or uses_response_template)

    # Llama 3's template raises on a turn with several calls.
    has_parallel_calls = any(len(message.get("tool_calls", ())) > 1 for message in conversation)
    writes_history = support.writes_history and (tool_format.opening or not has_parallel_calls)
    if not writes_history or (offer and not template_lists_tools):
        conversation = with_history_as_text(conversation, tool_format)
    if offer is None:
        return render(tokenizer, conversation, **options), reply
    if not template_lists_tools:
        conversation = with_tools_listed(
            conversation, offer.tools, tool_format, support.writes_system
        )
    definitions = [tool.definition for tool in offer.tools] if template_lists_tools else None
    prompt = render(tokenizer, conversation, **{**options, "tools": definitions})
    for tool in offer.tools:
        if tool.name not in prompt:
            raise ValueError(f"The chat template left the tool {tool.name!r} out of the prompt.")
    if template_lists_tools and uses_response_template:
        return prompt, reply._replace(response_template=response_template, prompt=prompt)
    return prompt, reply._replace(tool_format=tool_format)


def _thinking_after(prompt: str, prefill: str) -> Thinking:
    """`prefill` is the start of the reply, if the caller has written one."""
    if prefill.strip():
        is_open = prefill.lstrip().startswith(THINK) and END_THINK not in prefill
        return Thinking.OPEN if is_open else Thinking.NONE
    if prompt.rstrip().endswith(THINK):
        return Thinking.OPEN
    return Thinking.NONE if prompt.rstrip().endswith(END_THINK) else Thinking.OPTIONAL
