"""Fitting a conversation to a chat template that would refuse it, or leave part of it out.

OpenAI takes messages in nearly any order, and templates are far stricter. So we try the
conversation as it is, and then ever plainer forms of it, until the template writes all of one.
"""

import re
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

from minipaged.text.chat import ChatTemplate, Conversation
from minipaged.text.tool_formats import ToolFormat
from minipaged.text.tool_prompt import with_history_as_text

SYSTEM_ROLES = ("system", "developer")


def render_whole(
    template: ChatTemplate, conversation: Conversation, tool_format: ToolFormat, **options: Any
) -> str:
    """A prompt that holds every message and every call."""
    errors, tried = [], []
    for form in _ever_plainer(conversation, tool_format):
        if form not in tried:
            tried.append(form)
            try:
                _require_whole(template, form, options)
                return template.render(form, **options)
            except ValueError as error:
                errors.append(error)
    raise errors[0]


def _ever_plainer(conversation: Conversation, tool_format: ToolFormat) -> Iterator[Conversation]:
    yield conversation
    numbered = _with_short_call_ids(conversation)
    yield numbered
    for form in (numbered, with_history_as_text(conversation, tool_format)):
        alternating = _alternating(form)
        yield alternating
        yield _without_system(alternating)


def _require_whole(
    template: ChatTemplate, conversation: Conversation, options: dict[str, Any]
) -> None:
    """A template may escape or trim a text, so we look for a numbered word in place of each."""
    missing: dict[str, str] = {}  # word -> whose it is

    def word_for(owner: str) -> str:
        word = f"probe{len(missing)}probe"
        missing[word] = owner
        return word

    probes = []
    for message in conversation:
        probe = dict(message)
        if message["content"].strip():
            probe["content"] = word_for(f"a message of the role {message['role'][:80]!r}")
        if "tool_calls" in message:
            calls = message["tool_calls"]
            probe["tool_calls"] = [_with_argument(call, word_for("a call")) for call in calls]
        probes.append(probe)
    for word in re.findall(r"probe\d+probe", template.render(probes, **options).lower()):
        missing.pop(word, None)
    if missing:
        raise ValueError(f"The chat template leaves out {next(iter(missing.values()))}.")


def _with_argument(call: dict[str, Any], word: str) -> dict[str, Any]:
    function = call.get("function", call) | {"arguments": {"text": word}}
    return call | {"function": function} if "function" in call else function


def _with_short_call_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates insist on nine characters. Numbers stay the same in the next turn."""
    numbers, unanswered = count(1), []
    renamed = []
    for message in conversation:
        if "tool_calls" in message:
            unanswered = [
                (call.get("id"), f"{next(numbers):09}", call.get("function", call))
                for call in message["tool_calls"]
            ]
            calls = [{"id": new, "type": "function", "function": f} for _, new, f in unanswered]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            ids, answered = [old for old, _, _ in unanswered], message.get("tool_call_id")
            _, new, function = unanswered.pop(ids.index(answered) if answered in ids else 0)
            message = message | {"tool_call_id": new, "name": function["name"]}
        renamed.append(message)
    return renamed


def _alternating(conversation: Conversation) -> Conversation:
    """One system message, then the user, and never the user or the assistant twice in a row."""
    systems = [m | {"role": "system"} for m in conversation if m["role"] in SYSTEM_ROLES]
    said = [m for m in conversation if m["role"] not in SYSTEM_ROLES and not _says_nothing(m)]
    if not said or said[0]["role"] != "user":
        said.insert(0, {"role": "user", "content": " "})  # some templates refuse an empty one
    merged = []
    for role, run in groupby([*systems, *said], lambda message: message["role"]):
        messages = list(run)
        merged += messages if role == "tool" else [_merged(messages)]
    return merged


def _says_nothing(message: dict[str, Any]) -> bool:
    return message["role"] != "tool" and not (message["content"] or "tool_calls" in message)


def _without_system(conversation: Conversation) -> Conversation:
    if conversation[0]["role"] != "system":
        return conversation
    return [_merged(conversation[:2]), *conversation[2:]]


def _merged(messages: Conversation) -> dict[str, Any]:
    """It has the last one's role."""
    merged = {key: value for message in messages for key, value in message.items()}
    merged["content"] = "\n\n".join(m["content"] for m in messages if m["content"])
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for m in messages for call in m.get("tool_calls", ())]
    return merged
