"""A turn of a conversation: its prompt, the grammar of its reply, and how to read that reply.

`LLM.chat`, batch files and the server all come through here. The engine gets only a prompt and its
`SamplingParams`, and knows nothing of tools or reasoning.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minipaged.api.reply_constraint import whole_reply, without_ambiguous_tags
from minipaged.engine.validator import Validator
from minipaged.outputs import RequestOutput
from minipaged.sampling.params import SamplingParams
from minipaged.text.chat import ChatTemplate, as_prompt, read_conversation
from minipaged.text.reasoning import Thinking, first_tag
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.reply_parser import parser_for
from minipaged.text.tools import ToolOffer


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
        reply = without_ambiguous_tags(validator, reply, answer)
    if reply.is_constrained and (offer or reply.thinking is not Thinking.NONE):
        params.structured_outputs = whole_reply(validator, reply, answer)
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
        opening = first_tag(reply.think_tags.opening)
        barred = {i: -math.inf for i, token in added.items() if token.content == opening}
        params.logit_bias = {**(params.logit_bias or {}), **barred}


def split_replies(result: RequestOutput, reply: ReplyFormat) -> RequestOutput:
    """A finished result, with each answer's `content`, `reasoning` and `tool_calls`."""
    outputs = []
    for output in result.outputs:
        parts = parser_for(reply).feed(output.text, output.finish_reason)
        fields: dict[str, Any] = vars(parts) | {"reasoning": parts.reasoning or None}
        outputs.append(dataclasses.replace(output, **fields))
    return dataclasses.replace(result, outputs=outputs)
