"""A conversation becomes a prompt, through the model's chat template."""

from collections.abc import Mapping
from typing import Any

import jinja2

from minipaged import checks
from minipaged.text.tokenizer import Tokenizer, encode

Conversation = list[dict[str, Any]]


def chat_prompt(tokenizer: Tokenizer, messages: Conversation, **options: Any) -> dict[str, Any]:
    """`options` go to `apply_chat_template`."""
    if not isinstance(messages, list | tuple) or not messages:
        checks.reject("A conversation", "a non-empty list of messages", messages)
    if not (options.get("chat_template") or tokenizer.chat_template):
        raise ValueError("This model has no chat template. Use generate, or pass chat_template.")
    conversation = [_with_plain_content(message) for message in messages]
    options = {"add_generation_prompt": True, **options, "tokenize": False}
    try:
        text = tokenizer.apply_chat_template(conversation, **options)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"The chat template refused this conversation: {error}") from error
    # The template has written any start token already.
    return {"prompt": text, "prompt_token_ids": encode(tokenizer, text, add_special_tokens=False)}


def _with_plain_content(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.reject("A message", 'a dict such as {"role": "user", "content": "Hi"}', message)
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        checks.reject("A message's content", "a string or a list of text parts", content)
    return {**message, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
