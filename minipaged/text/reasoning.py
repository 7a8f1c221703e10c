"""How model families mark their reasoning, and whether a reply may begin with some."""

from collections.abc import Container
from enum import Enum, auto
from typing import NamedTuple


class ThinkTags(NamedTuple):
    opening: str
    closing: str
    gap: str  # between the closing tag and the answer
    around_answer: tuple[str, str] | None = None


THINK = ThinkTags("<think>", "</think>", "\n\n")
# By the names that the option `reasoning_parser` takes.
TAGS = {
    "gemma4": ThinkTags("<|channel>thought", "<channel|>", ""),
    "mistral": ThinkTags("[THINK]", "[/THINK]", ""),
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "granite": THINK._replace(around_answer=("<response>", "</response>")),
}
# Phi-4-mini-reasoning has no token for its tag, and its template shows only this.
PHI_REASONING = "an AI math expert developed by Microsoft"


class Thinking(Enum):
    NONE = auto()
    OPTIONAL = auto()  # the reply may begin with the opening tag
    OPEN = auto()  # the prompt has written that tag, so the reply begins with reasoning


def known_tags(template: str, added_tokens: Container[str]) -> ThinkTags | None:
    """None if neither the chat template nor the tokenizer shows that the model thinks."""
    if "<response></response>" in template:
        return TAGS["granite"]
    for place in (template, added_tokens):
        for tags in TAGS.values():
            if tags.opening in place or tags.closing in place:
                return tags
    return THINK if PHI_REASONING in template else None


def thinking_after(prompt: str, prefill: str, tags: ThinkTags) -> Thinking:
    """`prefill` is the start of the reply, if the caller has written one."""
    if prefill.strip():
        is_open = prefill.lstrip().startswith(tags.opening) and tags.closing not in prefill
        return Thinking.OPEN if is_open else Thinking.NONE
    if prompt.rstrip().endswith(tags.opening):
        return Thinking.OPEN
    return Thinking.NONE if prompt.rstrip().endswith(tags.closing) else Thinking.OPTIONAL


def first_tag(opening: str) -> str:
    """What may have a token of its own. Gemma's `<|channel>thought` is a tag and a word."""
    return "".join(opening.partition(">")[:2])
