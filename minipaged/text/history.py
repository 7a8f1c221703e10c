"""Fitting a conversation to a chat template that would refuse it, or leave part of it out.

OpenAI takes messages in nearly any order, and templates are far stricter. So we try the
conversation as it is, and then ever plainer forms of it, until the template writes all of one.
"""

import re
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

from minipaged.text.chat import SYSTEM_ROLES, ChatTemplate, Conversation
from minipaged.text.tool_formats import ToolFormat
from minipaged.text.tool_prompt import with_calls_as_text, with_history_as_text


def render_whole(
    template: ChatTemplate, conversation: Conversation, tool_format: ToolFormat, **options: Any
) -> str:
    """A prompt that holds every message and every call."""
    errors, tried = [], []
    is_continued = template.options.get("continue_final_message")
    for form in _ever_plainer(conversation, tool_format):
        if is_continued and form[-1]["role"] != conversation[-1]["role"]:
            continue  # the model would continue someone else's words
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
    yield _with_text_before_calls(numbered)
    forms = [numbered, with_history_as_text(conversation, tool_format)]
    if tool_format.has_tool_role:
        forms.insert(1, [with_calls_as_text(message, tool_format) for message in conversation])
    for form in forms:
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


def with_results_in_order(conversation: Conversation) -> Conversation:
    """Most templates write no ids, so a result is known only by its place among the calls."""
    ordered: Conversation = []
    for kind, run in groupby(conversation, lambda m: "calls" if "tool_calls" in m else m["role"]):
        messages = list(run)
        if kind == "calls":
            messages = [_merged(messages)]
        elif kind == "tool" and ordered:
            calls = ordered[-1].get("tool_calls", ())
            places = {str(call.get("id")): place for place, call in enumerate(calls)}
            messages.sort(key=lambda m: places.get(str(m.get("tool_call_id")), len(places)))
        ordered += messages
    return ordered


def _with_text_before_calls(conversation: Conversation) -> Conversation:
    """Llama 3's template writes a message's calls or its text, but not both."""
    apart = []
    for message in conversation:
        if "tool_calls" in message and message["content"]:
            apart.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        apart.append(message)
    return apart


def _with_short_call_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates insist on nine characters. Numbers stay the same in the next turn."""
    numbers, renamed = count(1), []
    unanswered: list[tuple[Any, dict[str, Any]]] = []  # each call's old id, and the new call
    for message in conversation:
        if "tool_calls" in message:
            unanswered = []
            for old in message["tool_calls"]:
                new = {"id": f"{next(numbers):09}", "type": "function"}
                unanswered.append((old.get("id"), new | {"function": old.get("function", old)}))
            message = message | {"tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            wanted = message.get("tool_call_id")
            place = next((i for i, (old_id, _) in enumerate(unanswered) if old_id == wanted), 0)
            _, call = unanswered.pop(place)
            message = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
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
