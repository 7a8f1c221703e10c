"""A conversation becomes a prompt, through the model's chat template."""

from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

from minipaged import checks
from minipaged.text.tokenizer import Tokenizer, encode
from minipaged.text.tools import read_past_calls

Conversation = list[dict[str, Any]]


def chat_prompt(tokenizer: Tokenizer, messages: Conversation, /, **options: Any) -> dict[str, Any]:
    """For a conversation with no tools. `options` go to `apply_chat_template`."""
    return as_prompt(tokenizer, render(tokenizer, read_conversation(messages), **options))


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
    thinking: dict[str, Any] = {}
    if reasoning_effort is not None:
        thinking["reasoning_effort"] = reasoning_effort
        thinking["enable_thinking"] = reasoning_effort != "none"
    return {
        **thinking,
        "chat_template": chat_template,
        "add_generation_prompt": add_generation_prompt and not continue_final_message,
        "continue_final_message": continue_final_message,
        **(template_kwargs or {}),
    }


def read_conversation(messages: Any) -> Conversation:
    if not isinstance(messages, list | tuple) or not messages:
        checks.reject("A conversation", "a non-empty list of messages", messages)
    return list(map(_read_message, messages))


def render(tokenizer: Tokenizer, conversation: Conversation, /, **options: Any) -> str:
    if not (options.get("chat_template") or tokenizer.chat_template):
        raise ValueError("This model has no chat template. Use generate, or pass chat_template.")
    options = {"add_generation_prompt": True, **options, "tokenize": False}
    try:
        return tokenizer.apply_chat_template(conversation, **options)
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"The chat template refused this conversation: {error}") from error


def end_of_turn_ids(tokenizer: Tokenizer, added_ids: Container[int], /, **options: Any) -> set[int]:
    """The tokenizer's end token, and an added token that the template puts after an answer.

    A fine-tune often ends its turn with one of these while its generation config names neither.
    """
    ending = _after_an_answer(tokenizer, options)
    first = encode(tokenizer, ending.strip(), add_special_tokens=False)[:1]
    ids = [*(each for each in first if each in added_ids), tokenizer.eos_token_id]
    return {each for each in ids if each is not None}


def _after_an_answer(tokenizer: Tokenizer, options: dict[str, Any]) -> str:
    """A second question follows, since some templates leave the last turn open."""
    answer, question = "The-last-words", {"role": "user", "content": "Hi"}
    turns = [question, {"role": "assistant", "content": answer}, question]
    options = options | {"add_generation_prompt": False, "continue_final_message": False}
    for opening in ([], [{"role": "system", "content": "Hi"}]):  # it may insist on one
        with suppress(ValueError):
            return render(tokenizer, [*opening, *turns], **options).partition(answer)[2]
    return ""


def as_prompt(tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    """The template has written any start token already."""
    return {"prompt": text, "prompt_token_ids": encode(tokenizer, text, add_special_tokens=False)}


def _read_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.reject("A message", 'a dict such as {"role": "user", "content": "Hi"}', message)
    message = dict(message)
    if calls := message.pop("tool_calls", None):  # some templates look only for the key
        message["tool_calls"] = read_past_calls(calls)
    if message.get("reasoning"):
        message.setdefault("reasoning_content", message["reasoning"])  # the name that templates use
    content = "" if calls and message.get("content") is None else message.get("content")
    if isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    if not isinstance(content, str):
        checks.reject("A message's content", "a string or a list of text parts", content)
    return message | {"content": content}


def _text_of(part: Any) -> str:
    kind = part.get("type", "text") if isinstance(part, Mapping) else part
    checks.one_of("The type of each of a message's text parts", kind, ["text"])
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        checks.reject("A text part", 'a dict such as {"type": "text", "text": "Hi"}', part)
    return part["text"]
