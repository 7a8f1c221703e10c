"""The constraint on a whole chat reply: any reasoning, and then tool calls or an answer."""

from collections.abc import Mapping
from functools import partial

from minipaged.engine.validator import Validator
from minipaged.sampling.json_schema import Check, schema_check, schema_rule
from minipaged.sampling.structured import (
    StructuredOutputsParams,
    check_of,
    checked_grammar,
    lark_of,
)
from minipaged.sampling.trial import compile_limit
from minipaged.text.reasoning import Thinking, first_tag
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.reply_grammar import reply_grammar
from minipaged.text.reply_parser import parser_for
from minipaged.text.tools import Tool


def without_ambiguous_tags(
    validator: Validator, reply: ReplyFormat, answer: StructuredOutputsParams
) -> ReplyFormat:
    """How a reply begins must say whether it is reasoning, a call or the constrained answer."""

    def could_be_mistaken_for(tag: str) -> bool:
        # Unless the tag is one token, llguidance commits to it after two characters.
        is_token = first_tag(tag) in validator.turn_writer.added_tokens
        grammar = validator.grammars.compile(lark_of(answer))
        return grammar.may_begin_with(first_tag(tag) if is_token else tag[:2])

    form = reply.tool_format
    if form and reply.offer and not reply.offer.is_forced and could_be_mistaken_for(form.opening):
        raise ValueError(
            f"The constraint allows an answer that begins like {form.opening}, so it could not be "
            f"told from a call. Rule out {form.opening[0]} at its start, or leave the tools out."
        )
    if reply.thinking is Thinking.OPTIONAL and could_be_mistaken_for(reply.think_tags.opening):
        return reply._replace(thinking=Thinking.NONE)
    return reply


def whole_reply(
    validator: Validator, reply: ReplyFormat, answer: StructuredOutputsParams | None
) -> StructuredOutputsParams:
    """One grammar for the reasoning, and then the calls or the answer."""
    tools, is_forced = (reply.offer.allowed, reply.offer.is_forced) if reply.offer else ([], False)
    with compile_limit():  # all the tools share one
        arguments = {tool.name: _arguments_rule(tool, is_forced) for tool in tools}
    added_tokens = validator.turn_writer.added_tokens
    lark = reply_grammar(reply, lark_of(answer) if answer else None, arguments, added_tokens)
    validator.grammars.vocabulary()  # first, so that a tokenizer's fault is not blamed on a tool
    try:
        validator.grammars.compile(lark)
    except ValueError:
        for name, rule in arguments.items():  # to say whose schema it was
            try:
                validator.grammars.compile(f"start: {rule}")
            except ValueError as error:
                raise ValueError(f"Tool {name!r}: {error}") from None
        raise
    enforced = (tool for tool in tools if is_forced or tool.is_strict)
    tool_checks = {tool.name: schema_check(tool.schema) for tool in enforced}
    answer_check = check_of(answer) if answer else None
    return checked_grammar(lark, partial(_check_reply, reply, answer_check, tool_checks))


def _check_reply(
    reply: ReplyFormat, answer_check: Check | None, tool_checks: Mapping[str, Check], text: str
) -> None:
    """A grammar may allow more than a schema does, so the finished parts are checked too."""
    parts = parser_for(reply).feed(text, "stop")
    for function in (call.function for call in parts.tool_calls):
        if check := tool_checks.get(function.name):
            try:
                check(function.arguments)
            except ValueError as error:
                raise ValueError(f"Tool {function.name!r}: {error}") from None
    if not parts.tool_calls and reply.offer and reply.offer.is_forced:
        raise ValueError("The reply holds no call that can be read.")
    if not parts.tool_calls and answer_check:
        answer_check(parts.content)


def _arguments_rule(tool: Tool, is_forced: bool) -> str:
    try:
        return schema_rule(tool.schema if is_forced or tool.is_strict else {"type": "object"})
    except ValueError as error:
        raise ValueError(f"Tool {tool.name!r}: {error}") from None
