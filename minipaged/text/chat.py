"""A conversation becomes a prompt, through the model's chat template."""

import re
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from minipaged import checks
from minipaged.text.control_tokens import ControlTokens, encode_shielded, unshielded
from minipaged.text.tokenizer import Tokenizer, encode, require_unicode
from minipaged.text.tools import read_past_calls

Conversation = list[dict[str, Any]]

SYSTEM_ROLES = ("system", "developer")  # OpenAI's old and new name
QUESTION = {"role": "user", "content": "The-question"}  # for trying a template out


class ChatTemplate:
    """A tokenizer's template, with one request's arguments for `apply_chat_template`."""

    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.source = source_of(tokenizer, options)

    def render(self, conversation: Conversation, **options: Any) -> str:
        if self._reads_only_parts:
            conversation = list(map(_in_parts, conversation))
        if "<think>" in self.source and "reasoning_content" not in self.source:
            conversation = list(map(_with_thinking, conversation))
        return self._apply(conversation, options)

    def try_out(self, conversation: Conversation, **options: Any) -> str:
        """What it writes for a made-up conversation, or nothing if it refuses."""
        with suppress(ValueError):
            return self.render(conversation, continue_final_message=False, **options)
        return ""

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Some templates of multimodal models loop over parts, and find none in a string."""

        def writes(message: dict[str, Any]) -> bool:
            with suppress(ValueError):
                prompt = self._apply([message], {"continue_final_message": False})
                return QUESTION["content"].lower() in prompt.lower()
            return False

        return not writes(QUESTION) and writes(_in_parts(QUESTION))

    def _apply(self, conversation: Conversation, options: Mapping[str, Any]) -> str:
        options = {"add_generation_prompt": True, **self.options, **options, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(conversation, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            cause = unshielded(str(error))
            raise ValueError(f"The chat template refused this conversation: {cause}") from error

    def end_of_turn_ids(self, added_ids: Container[int]) -> set[int]:
        """The tokenizer's end token, and an added token that the template puts after an answer.

        A fine-tune often ends its turn with one of these while its generation config names neither.
        """
        # A second question follows, since some templates leave the last turn open.
        turns = [QUESTION, {"role": "assistant", "content": "The-last-words"}, QUESTION]
        system = {"role": "system", "content": "Hi"}  # it may insist on one
        prompt = self.try_out(turns) or self.try_out([system, *turns])
        ending = unshielded(prompt.partition("The-last-words")[2].strip())
        first = encode(self.tokenizer, ending, add_special_tokens=False)[:1]
        ids = [*(each for each in first if each in added_ids), self.tokenizer.eos_token_id]
        return {each for each in ids if each is not None}


def source_of(tokenizer: Tokenizer, options: Mapping[str, Any]) -> str:
    """The template's text. If the tokenizer has several, the text of them all."""
    given, own = options.get("chat_template"), tokenizer.chat_template
    if not (given or own):
        raise ValueError("This model has no chat template. Use generate, or pass chat_template.")
    return str(own.get(given, given or own) if isinstance(own, dict) else given or own)


def template_options(
    template_kwargs: Any,
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    reasoning_effort: str | None = None,
) -> dict[str, Any]:
    """The arguments of `apply_chat_template`. A message that is continued opens no new turn."""
    if not isinstance(template_kwargs, Mapping | None):
        checks.reject("chat_template_kwargs", "a dict", template_kwargs)
    if not isinstance(chat_template, str | None):
        checks.reject("chat_template", "a string", chat_template)
    options = {
        "chat_template": chat_template,
        "add_generation_prompt": add_generation_prompt and not continue_final_message,
        "continue_final_message": continue_final_message,
    }
    if reasoning_effort is not None:
        if not isinstance(reasoning_effort, str):
            checks.reject("reasoning_effort", 'a string such as "low"', reasoning_effort)
        thinks = reasoning_effort != "none"  # templates know this switch by two names
        options |= {"reasoning_effort": reasoning_effort}
        options |= {"enable_thinking": thinks, "thinking": thinks}
    return options | dict(template_kwargs or {})


def read_conversation(messages: Any) -> Conversation:
    if not isinstance(messages, list | tuple) or not messages:
        checks.reject("A conversation", "a non-empty list of messages", messages)
    return list(map(_read_message, messages))


def shield_conversation(conversation: Conversation, controls: ControlTokens) -> Conversation:
    """What the assistant said keeps its control tokens, such as `<think>`: the model wrote them."""
    shielded = []
    for message in conversation:
        own = (
            ("content", "reasoning", "reasoning_content") if message["role"] == "assistant" else ()
        )
        others = {key: value for key, value in message.items() if key not in own}
        shielded.append(controls.shield(others) | {k: message[k] for k in own if k in message})
    return shielded


def as_prompt(tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    """From shielded text. The template has written any start token already."""
    token_ids = encode_shielded(tokenizer, text, add_special_tokens=False)
    return {"prompt": unshielded(text), "prompt_token_ids": token_ids}


def _read_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.reject("A message", 'a dict such as {"role": "user", "content": "Hi"}', message)
    if not re.fullmatch(r"[\w-]+", message["role"]):  # a template may write it inside a tag
        checks.reject("A message's role", 'a word such as "user"', message["role"])
    message = dict(message)
    if calls := message.pop("tool_calls", None):  # some templates look only for the key
        message["tool_calls"] = read_past_calls(calls)
    if message.get("reasoning"):
        message.setdefault("reasoning_content", message["reasoning"])  # the name that templates use
    content, refusal = message.get("content"), message.pop("refusal", None)
    if not content and refusal:
        content = refusal
    elif content is None and message["role"] == "assistant":  # it only called, or only thought
        content = ""
    if isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    if not isinstance(content, str):
        checks.reject("A message's content", "a string or a list of text parts", content)
    return message | {"content": require_unicode(content)}


def _text_of(part: Any) -> str:
    kind = part.get("type", "text") if isinstance(part, Mapping) else part
    checks.one_of("The type of each of a message's text parts", kind, ["text", "refusal"])
    if not isinstance(part, Mapping) or not isinstance(part.get(kind), str):
        checks.reject("A text part", 'a dict such as {"type": "text", "text": "Hi"}', part)
    return part[kind]


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """Some of LFM2.5's templates know the reasoning only by this name."""
    thought = message.get("reasoning_content")
    return {"thinking": thought} | message if thought else message


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
