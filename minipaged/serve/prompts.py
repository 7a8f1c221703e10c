"""A request's prompt as the engine takes it: encoded, and truncated if that was asked."""

from typing import Any

from minipaged.engine.validator import Validator
from minipaged.serve import limits, protocol
from minipaged.serve.errors import context_length_exceeded
from minipaged.text.detokenizer import BROKEN, decode
from minipaged.text.tokenizer import Tokenizer, added_around


def require_short(validator: Validator, text: str, param: str) -> str:
    if len(text) > most_characters(validator):
        problem = f"{len(text):,} characters are too many for a context of that size. Shorten it."
        raise context_length_exceeded(validator.max_length, problem, param)
    return text


def fit_text(validator: Validator, asked: protocol.Generation, text: str) -> str:
    """What is worth tokenising."""
    if asked.truncate_prompt_tokens is None:
        return require_short(validator, text, asked.PROMPT_FIELD)
    num_start = _start_length(validator.require_tokenizer("The server"), text)
    return _cut(asked, text, most_characters(validator), num_start)


def truncate(
    validator: Validator, asked: protocol.Generation, max_tokens: int | None, prompt: dict[str, Any]
) -> dict[str, Any]:
    """A model answers badly without its start token, so that is kept and counted."""
    if (most := asked.truncate_prompt_tokens) == -1:
        most = validator.max_length - (max_tokens or max(1, validator.max_length // 4))
        if most < 1:
            raise ValueError(
                f"With truncate_prompt_tokens of -1, max_tokens must be below the "
                f"{validator.max_length} tokens that are served, or none of the prompt is left."
            )
    token_ids = prompt["prompt_token_ids"]
    if most is None or len(token_ids) <= most:
        return prompt
    tokenizer = validator.require_tokenizer("The server")
    if most <= (num_start := _start_length(tokenizer, token_ids)):
        raise ValueError("truncate_prompt_tokens leaves nothing of the prompt but its start token.")
    token_ids = _cut(asked, token_ids, most, num_start)
    if prompt["prompt"] is None:
        return {"prompt_token_ids": token_ids}
    text = decode(tokenizer, token_ids[num_start:], skip_special_tokens=False)  # for `echo`
    ends_in_half_a_character = text.endswith(BROKEN)
    return {"prompt": None if ends_in_half_a_character else text, "prompt_token_ids": token_ids}


def most_characters(validator: Validator) -> int:
    return limits.CHARACTERS_PER_TOKEN * validator.max_model_len


def _start_length(tokenizer: Tokenizer, prompt: str | list[int]) -> int:
    """How many of its first characters, or tokens, are the start token."""
    added, named = added_around(tokenizer)[0], getattr(tokenizer, "bos_token_id", None)
    if not added and named is None:
        return 0
    start: Any = added or [named]  # some tokenizers leave it to the chat template
    if isinstance(prompt, str):
        start = decode(tokenizer, start, skip_special_tokens=False)
    # SmolLM2 names the token that opens every turn. After it, a user's words would name a role.
    opens_turns = not added and prompt.count(start if isinstance(prompt, str) else start[0]) > 1
    return len(start) if prompt[: len(start)] == start and not opens_turns else 0


def _cut(asked: protocol.Generation, items: Any, count: int, num_start: int) -> Any:
    if len(items) <= count or asked.truncation_side == "right":
        return items[:count]
    return items[:num_start] + items[len(items) - count + num_start :]
