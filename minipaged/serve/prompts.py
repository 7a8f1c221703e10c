"""A request's prompt as the engine takes it: encoded, truncated if that was asked, and salted."""

from typing import Any

from minipaged.engine.validator import Validator
from minipaged.serve import limits, protocol
from minipaged.serve.errors import context_length_exceeded
from minipaged.text.tokenizer import encode


def require_short(validator: Validator, text: str, param: str) -> str:
    if len(text) > most_characters(validator):
        problem = f"{len(text):,} characters are too many for a context of that size. Shorten it."
        raise context_length_exceeded(validator.max_length, problem, param)
    return text


def fit_text(validator: Validator, asked: protocol.Generation, text: str) -> str:
    """What is worth tokenising."""
    if asked.truncate_prompt_tokens is None:
        return require_short(validator, text, asked.PROMPT_FIELD)
    return _keep(asked, text, most_characters(validator))


def make_prompt(
    validator: Validator,
    asked: protocol.Generation,
    max_tokens: int | None,
    text: str | None,
    token_ids: Any = None,
) -> dict[str, Any]:
    if token_ids is None:
        tokenizer = validator.require_tokenizer("The server")
        token_ids = encode(tokenizer, text, asked.add_special_tokens)
    if (most := asked.truncate_prompt_tokens) == -1:
        most = validator.max_length - (max_tokens or max(1, validator.max_length // 4))
        if most < 1:
            raise ValueError(
                f"With truncate_prompt_tokens of -1, max_tokens must be below the "
                f"{validator.max_length} tokens that are served, or none of the prompt is left."
            )
    if most is not None and len(token_ids) > most:
        text, token_ids = None, _keep(asked, token_ids, most)
    return {"prompt": text, "prompt_token_ids": token_ids, "cache_salt": asked.cache_salt}


def most_characters(validator: Validator) -> int:
    return limits.CHARACTERS_PER_TOKEN * validator.max_model_len


def _keep(asked: protocol.Generation, items: Any, count: int) -> Any:
    return items[-count:] if asked.truncation_side == "left" else items[:count]
