"""Writing the prompt of a turn, and working out from the chat template how its reply will look."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from minipaged.text import reasoning
from minipaged.text.chat import (
    QUESTION,
    ChatTemplate,
    Conversation,
    as_prompt,
    shield_conversation,
    source_of,
)
from minipaged.text.control_tokens import ControlTokens
from minipaged.text.history import render_whole, with_results_in_order
from minipaged.text.reasoning import Thinking, ThinkTags
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.reply_parser import REASONING_FIELDS
from minipaged.text.tokenizer import Tokenizer
from minipaged.text.tool_formats import FORMATS, Parsers, ToolFormat
from minipaged.text.tool_prompt import with_history_as_text, with_tools_listed

# Tags that a tokenizer may have tokens for, though its template never writes them.
KNOWN_TAGS = " ".join(
    [tag for form in FORMATS.values() for tag in (form.opening, form.closing)]
    + [tag for tags in reasoning.TAGS.values() for tag in (tags.opening, tags.closing)]
    + ["<tool_response>", "</tool_response>"]
)


class WrittenTurn(NamedTuple):
    prompt: str  # shielded
    reply: ReplyFormat
    template: ChatTemplate


class TurnWriter:
    def __init__(self, tokenizer: Tokenizer, parsers: Parsers) -> None:
        self.tokenizer = tokenizer
        self._tool_format = FORMATS.get(parsers.tool_call or "")
        self._think_tags = reasoning.TAGS.get(parsers.reasoning or "")
        self._control_tokens = lru_cache(maxsize=8)(partial(ControlTokens, tokenizer))

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return self.tokenizer.get_added_vocab()

    def write(
        self, conversation: Conversation, reply: ReplyFormat, options: Mapping[str, Any]
    ) -> WrittenTurn:
        """`options` go to the chat template."""
        controls = self._control_tokens(source_of(self.tokenizer, options) + KNOWN_TAGS)
        variables = {name: value for name, value in options.items() if name != "chat_template"}
        tools = [tool.definition for tool in reply.offer.tools] if reply.offer else []
        try:
            conversation = shield_conversation(with_results_in_order(conversation), controls)
            variables, tools = controls.shield(variables), controls.shield(tools)
        except RecursionError:
            raise ValueError("The conversation or its tools are nested too deeply.") from None
        template = ChatTemplate(self.tokenizer, {**options, **variables})
        if tools:
            prompt, reply = self._write_with_tools(template, conversation, tools, reply)
        else:
            has_calls = any("tool_calls" in message for message in conversation)
            form = self._known_format(template) if has_calls else None
            prompt = render_whole(template, conversation, form or FORMATS["smollm2"])
        prefill = conversation[-1]["content"] if options.get("continue_final_message") else ""
        tags = self._think_tags or reasoning.known_tags(template.source, self.added_tokens)
        tags = tags and _with_own_gap(tags, template)
        if tags and options.get("reasoning_effort") == "none" and not prefill:
            prompt += self._end_of_thought(template, prompt, tags)
        reply = self._with_thinking(reply, prompt, prefill, tags)
        return WrittenTurn(prompt, reply._replace(prompt=prompt), template)

    def _write_with_tools(
        self, template: ChatTemplate, conversation: Conversation, tools: Any, reply: ReplyFormat
    ) -> tuple[str, ReplyFormat]:
        """The template lists the tools if it can, in a format that we read. Else we list them."""
        assert reply.offer is not None
        known = self._known_format(template)
        is_call_or_answer = reply.has_constrained_answer and not reply.offer.is_forced
        if known and not known.opening and is_call_or_answer:
            known = None  # with no tags, a call and an answer would both begin with a bracket
        shows_tools = "listed_probe" in template.try_out([QUESTION], tools=[_PROBE_TOOL])
        form = known or FORMATS["hermes" if shows_tools else "smollm2"]
        declared = None if known or reply.is_constrained else self._declaring("tool_calls")
        if shows_tools and (known or declared):
            with suppress(ValueError):  # it may refuse a tool, such as one with no description
                prompt = render_whole(template, conversation, form, tools=tools)
                _require_tools(prompt, tools)
                if declared:
                    return prompt, reply._replace(response_template=declared)
                return prompt, reply._replace(tool_format=form)
        conversation = with_tools_listed(with_history_as_text(conversation, form), tools, form)
        prompt = render_whole(template, conversation, form, tools=None)
        _require_tools(prompt, tools)
        return prompt, reply._replace(tool_format=form)

    def _known_format(self, template: ChatTemplate) -> ToolFormat | None:
        if self._tool_format:
            return self._tool_format
        text = "".join(template.try_out(each, tools=[_PROBE_TOOL]) for each in _PROBES)
        return next((form for form in FORMATS.values() if re.search(form.signature, text)), None)

    def _declaring(self, *fields: str) -> dict[str, Any] | None:
        """The tokenizer's own description of its replies, if that has one of these fields."""
        declared = getattr(self.tokenizer, "response_template", None) or {}
        return declared if any(name in declared.get("fields", ()) for name in fields) else None

    def _end_of_thought(self, template: ChatTemplate, prompt: str, tags: ThinkTags) -> str:
        """What to add to a prompt so that no thought follows, where the template has no switch."""
        thinking = reasoning.thinking_after(prompt, "", tags)
        if thinking is Thinking.OPEN:
            return f"{tags.gap[:1]}{tags.closing}{tags.gap}"
        can_be_barred = reasoning.first_tag(tags.opening) in self.added_tokens
        if (
            thinking is Thinking.OPTIONAL
            and not can_be_barred
            and "thinking" not in template.source
        ):
            return f"{tags.opening}\n\n{tags.closing}{tags.gap}"
        return ""

    def _with_thinking(
        self, reply: ReplyFormat, prompt: str, prefill: str, tags: ThinkTags | None
    ) -> ReplyFormat:
        """`tags` is None if we know of none for this model."""
        if tags:
            thinking = reasoning.thinking_after(prompt, prefill, tags)
            return reply._replace(thinking=thinking, think_tags=tags)
        declared = self._declaring(*REASONING_FIELDS)
        if declared and reply.offer is None and not reply.is_constrained:
            return reply._replace(response_template=declared)
        # A model that never learned to think would only wander off, if its grammar let it.
        if reply.offer and not (reply.offer.is_forced or reply.has_constrained_answer):
            thinking = reasoning.thinking_after(prompt, prefill, reasoning.THINK)
            return reply._replace(thinking=thinking)
        return reply


def _with_own_gap(tags: ThinkTags, template: ChatTemplate) -> ThinkTags:
    """LFM2.5 and LFM3 leave no blank line between a thought and the answer."""
    message = {"role": "assistant", "content": "The-answer", "reasoning_content": "The-thought"}
    has_none = f"The-thought{tags.closing}The-answer" in template.try_out([QUESTION, message])
    return tags._replace(gap="") if has_none else tags


def _require_tools(prompt: str, tools: list[dict[str, Any]]) -> None:
    for name in (tool["function"]["name"] for tool in tools):
        if name not in prompt:
            raise ValueError(f"The chat template left the tool {name!r} out of the prompt.")


def chat_prompt(tokenizer: Tokenizer, conversation: Conversation) -> dict[str, Any]:
    """For a conversation with no tools, and no engine."""
    turn = TurnWriter(tokenizer, Parsers()).write(conversation, ReplyFormat(None, False), {})
    return as_prompt(tokenizer, turn.prompt)


_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "listed_probe",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"n": {"type": "integer", "description": "N"}},
        },
    },
}
_CALL = {"name": "called_probe", "arguments": {"probe": 7}}
_CALL_ID = "a1b2c3d4e"  # some templates insist on nine characters
# A template shows its format where it lists the tools, or where it writes a call.
_PROBES: list[Conversation] = [
    [QUESTION],
    [{"role": "system", "content": "Hi", "tools": "[]"}, QUESTION],
    [
        QUESTION,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
        },
        {"role": "tool", "tool_call_id": _CALL_ID, "name": _CALL["name"], "content": "Done"},
    ],
]
