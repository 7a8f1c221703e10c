"""A conversation becomes a prompt, through the model's chat template."""

from collections.abc import Callable, Mapping
from typing import Any

from minipaged import checks
from minipaged.text.tokenizer import Tokenizer, encode

Conversation = list[dict[str, Any]]


def chat_prompts(
    tokenizer: Tokenizer, messages: Any, template_kwargs: Mapping[str, Any] | None, **options: Any
) -> list[dict[str, Any]]:
    """For one conversation, or for each of a list of them."""
    if not isinstance(template_kwargs, Mapping | None):
        checks.reject("chat_template_kwargs", "a dict", template_kwargs)
    options |= template_kwargs or {}
    is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list)
    conversations = messages if is_many else [messages]
    return [chat_prompt(tokenizer, conversation, **options) for conversation in conversations]


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Conversation,
    check_text: Callable[[str], None] = lambda text: None,
    /,
    **options: Any,
) -> dict[str, Any]:
    """`options` go to `apply_chat_template`. `check_text` may refuse before any tokenising."""
    if not isinstance(messages, list | tuple) or not messages:
        checks.reject("A conversation", "a non-empty list of messages", messages)
    if not (options.get("chat_template") or tokenizer.chat_template):
        raise ValueError("This model has no chat template. Use generate, or pass chat_template.")
    conversation = [_with_plain_content(message) for message in messages]
    options = {"add_generation_prompt": True, **options, "tokenize": False}
    try:
        text = tokenizer.apply_chat_template(conversation, **options)
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"The chat template refused this conversation: {error}") from error
    check_text(text)
    # The template has written any start token already.
    return {"prompt": text, "prompt_token_ids": encode(tokenizer, text, add_special_tokens=False)}


def _with_plain_content(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.reject("A message", 'a dict such as {"role": "user", "content": "Hi"}', message)
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    if not isinstance(content, str):
        checks.reject("A message's content", "a string or a list of text parts", content)
    return {**message, "content": content}


def _text_of(part: Any) -> str:
    kind = part.get("type", "text") if isinstance(part, Mapping) else part
    checks.one_of("The type of each of a message's text parts", kind, ["text"])
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        checks.reject("A text part", 'a dict such as {"type": "text", "text": "Hi"}', part)
    return part["text"]
