"""From an entry and the command's flags to a prompt and its `SamplingParams`."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

from minipaged.api.chat import prepare_turn
from minipaged.batch.entry_fields import PROMPT_FIELDS, SAMPLING_FIELDS, TOOL_FIELDS
from minipaged.batch.framing import Framing
from minipaged.engine.validator import Validator
from minipaged.sampling.params import SamplingParams, with_implied_settings
from minipaged.sampling.structured import with_response_format
from minipaged.text.chat import SYSTEM_ROLES
from minipaged.text.control_tokens import ControlTokens, encode_shielded
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.tools import read_offer

Json = dict[str, Any]

FREE_TEXT_TOKENS = 128  # a text that is only continued may have no end


class Question(NamedTuple):
    prompt: Json
    params: SamplingParams
    reply: ReplyFormat | None  # a chat has one


class QuestionReader:
    def __init__(self, validator: Validator, flags: Json, framing: Framing) -> None:
        """`flags` are the command's sampling settings, which an entry's own replace."""
        self.validator, self.flags, self.framing = validator, flags, framing
        if framing.is_chat and not validator.require_tokenizer("--chat").chat_template:
            raise ValueError("This model has no chat template. Leave out --chat and --system.")
        if framing.flags:  # what would fail for every entry fails once, here
            prompt, params, _ = self.from_entry({"prompt": "a"})
            validator.make_request("trial", prompt, params)

    def from_row(self, row: Json) -> Question:
        """Its fields are only data, for `--template`."""
        assert self.framing.template is not None
        parts = self.framing.template.fill(row)
        text = "".join(text for text, _ in parts)
        if self.framing.is_chat:  # which keeps all of a user's message as text
            return self.from_entry({"prompt": text})
        tokenizer = self.validator.require_tokenizer("--template")
        token_ids = encode_shielded(tokenizer, self._control_tokens.shield_parts(parts), True)
        prompt = {"prompt": text, "prompt_token_ids": token_ids}
        return Question(prompt, self._params({}, is_chat=False), None)

    def from_entry(self, entry: Json) -> Question:
        fields = dict(entry)
        prompt = {name: fields.pop(name) for name in PROMPT_FIELDS if name in fields}
        if len(prompt) != 1:
            raise ValueError(f"It needs exactly one of {', '.join(PROMPT_FIELDS)}.")
        offer = read_offer(*(fields.pop(name, default) for name, default in TOOL_FIELDS.items()))
        if "messages" in prompt or self.framing.is_chat:
            params = self._params(fields, is_chat=True)
            turn = prepare_turn(self.validator, self._messages(prompt), params, offer, {})
            return Question(turn.prompt, turn.params, turn.reply)
        if offer:
            raise ValueError("tools need messages, or --chat.")
        return Question(prompt, self._params(fields, is_chat=False), None)

    def settings(self, own: Json) -> Json:
        """An entry's, over the flags."""
        return with_implied_settings(self.validator.default_params, self.flags | own)

    def default_length(self, has_an_end: bool) -> int:
        """A turn of a chat has an end, and so has an answer to a schema."""
        if not has_an_end:
            return FREE_TEXT_TOKENS
        models_own = self.validator.default_params.max_tokens
        return (self.validator.has_default_length and models_own) or self.validator.max_model_len

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        tokenizer = self.validator.require_tokenizer("--template")
        return ControlTokens(tokenizer, str(tokenizer.chat_template))

    def _messages(self, prompt: Json) -> Any:
        match prompt:
            case {"prompt_token_ids": _}:
                raise ValueError("--chat needs a prompt or messages, not prompt_token_ids.")
            case {"prompt": str(text)} if not text.strip():
                raise ValueError("The prompt is empty.")
        messages = prompt.get("messages", [{"role": "user", "content": prompt.get("prompt")}])
        match messages:
            case [{"role": role}, *_] if role in SYSTEM_ROLES:
                return messages
            case [_, *_] if self.framing.system is not None:
                return [{"role": "system", "content": self.framing.system}, *messages]
        return messages

    def _params(self, own: Json, is_chat: bool) -> SamplingParams:
        fields = self.settings(own)
        if not fields.keys() & {"response_format", "structured_outputs"}:
            fields["structured_outputs"] = self.framing.constraint
        fields["structured_outputs"] = constraint = with_response_format(
            fields.pop("response_format", None), fields.get("structured_outputs")
        )
        if unknown := fields.keys() - SAMPLING_FIELDS:
            name = min(unknown)
            raise ValueError(f"{name[:80]!r} is not supported. Data of your own can go in 'id'.")
        if isinstance(bias := fields.get("logit_bias"), dict):  # JSON's keys are strings
            fields["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in bias.items()}
        fields.setdefault("max_tokens", self.default_length(is_chat or constraint is not None))
        return dataclasses.replace(self.validator.default_params, **fields)
