"""A turn of a conversation: its prompt, the grammar of its reply, and how to read that reply.

`LLM.chat`, batch files and the server all come through here. The engine gets only a prompt and its
`SamplingParams`, and knows nothing of tools or reasoning.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minipaged.engine.validator import Validator
from minipaged.outputs import RequestOutput
from minipaged.sampling.json_schema import schema_rule
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.structured import StructuredOutputsParams, lark_of
from minipaged.text.chat import ChatTemplate, as_prompt, read_conversation
from minipaged.text.reasoning import Thinking
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.reply_grammar import reply_grammar
from minipaged.text.reply_parser import parser_for
from minipaged.text.tools import Tool, ToolOffer


class Turn(NamedTuple):
    prompt: dict[str, Any]
    params: SamplingParams
    reply: ReplyFormat


def prepare_turn(
    validator: Validator,
    messages: Any,
    params: SamplingParams | None,
    offer: ToolOffer | None,
    template_options: Mapping[str, Any],
    fit_text: Callable[[str], str] = lambda text: text,
) -> Turn:
    """`fit_text` may refuse or shorten the prompt before it is tokenised."""
    writer = validator.turn_writer
    if params is None and not validator.has_default_length:  # 16 tokens would cut the turn off
        params = dataclasses.replace(validator.default_params, max_tokens=None)
    params, conversation = validator.check_params(params), read_conversation(messages)
    fit_text("".join(message["content"] for message in conversation))  # to refuse at no cost
    answer = params.structured_outputs
    reply = ReplyFormat(offer, has_constrained_answer=answer is not None)
    text, reply, template = writer.write(conversation, reply, template_options)
    if answer and not (answer.json is not None or answer.json_object):  # JSON begins with no tag
        reply = _without_ambiguous_tags(validator, reply, answer)
    if reply.is_constrained and (offer or reply.thinking is not Thinking.NONE):
        params.structured_outputs = _whole_reply(validator, reply, answer)
    _heed_control_tokens(validator, template, reply, params)
    return Turn(as_prompt(writer.tokenizer, fit_text(text)), params, reply)


def _heed_control_tokens(
    validator: Validator, template: ChatTemplate, reply: ReplyFormat, params: SamplingParams
) -> None:
    """Stop at the end of the turn, keep the parser's tags in the text, and bar unwanted thought."""
    added = {i: token for i, token in validator.added_tokens.items() if i < validator.vocab_size}
    if not params.ignore_eos:
        ends = template.end_of_turn_ids(added) - validator.end_token_ids
        more = [i for i in sorted(ends) if i < validator.vocab_size]
        params.stop_token_ids = [*(params.stop_token_ids or ()), *more]
    markup = reply.markup
    if reply.response_template or any(t.special and t.content in markup for t in added.values()):
        params.skip_special_tokens = False
    if reply.thinking is Thinking.OPTIONAL and template.options.get("reasoning_effort") == "none":
        opening = _first_tag(reply.think_tags.opening)
        barred = {i: -math.inf for i, token in added.items() if token.content == opening}
        params.logit_bias = {**(params.logit_bias or {}), **barred}


def _first_tag(opening: str) -> str:
    """Gemma's `<|channel>thought` is a token and a word."""
    return "".join(opening.partition(">")[:2])


def split_replies(result: RequestOutput, reply: ReplyFormat) -> RequestOutput:
    """A finished result, with each answer's `content`, `reasoning` and `tool_calls`."""
    outputs = []
    for output in result.outputs:
        parts = parser_for(reply).feed(output.text, is_last=True)
        fields: dict[str, Any] = vars(parts) | {"reasoning": parts.reasoning or None}
        outputs.append(dataclasses.replace(output, **fields))
    return dataclasses.replace(result, outputs=outputs)


def _without_ambiguous_tags(
    validator: Validator, reply: ReplyFormat, answer: StructuredOutputsParams
) -> ReplyFormat:
    """How a reply begins must say whether it is reasoning, a call or the constrained answer."""

    def could_be_mistaken_for(tag: str) -> bool:
        # Unless the tag is one token, llguidance commits to it after two characters.
        is_token = _first_tag(tag) in validator.turn_writer.added_tokens
        grammar = validator.grammars.compile(lark_of(answer))
        return grammar.may_begin_with(_first_tag(tag) if is_token else tag[:2])

    form = reply.tool_format
    if form and reply.offer and not reply.offer.is_forced and could_be_mistaken_for(form.opening):
        raise ValueError(
            f"The constraint allows an answer that begins like {form.opening}, so it could not be "
            f"told from a call. Rule out {form.opening[0]} at its start, or leave the tools out."
        )
    if reply.thinking is Thinking.OPTIONAL and could_be_mistaken_for(reply.think_tags.opening):
        return reply._replace(thinking=Thinking.NONE)
    return reply


def _whole_reply(
    validator: Validator, reply: ReplyFormat, answer: StructuredOutputsParams | None
) -> StructuredOutputsParams:
    """One grammar for the reasoning, and then the calls or the answer."""
    tools, is_forced = (reply.offer.allowed, reply.offer.is_forced) if reply.offer else ([], False)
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
    return StructuredOutputsParams(grammar=lark)


def _arguments_rule(tool: Tool, is_forced: bool) -> str:
    try:
        return schema_rule(tool.schema if is_forced or tool.is_strict else {"type": "object"})
    except ValueError as error:
        raise ValueError(f"Tool {tool.name!r}: {error}") from None
