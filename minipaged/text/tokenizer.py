"""Text to tokens."""

from typing import Any, Protocol

from minipaged import checks


class Tokenizer(Protocol):
    """The part of a Transformers tokenizer that the engine uses."""

    chat_template: Any
    eos_token_id: int | None
    backend_tokenizer: Any  # most classes have one
    added_tokens_decoder: Any

    def __hash__(self) -> int: ...
    def __len__(self) -> int: ...
    def __call__(self, texts: list[str], **options: Any) -> Any: ...
    def encode(self, text: str, **options: Any) -> list[int]: ...
    def decode(self, token_ids: list[int], **options: Any) -> str: ...
    def convert_ids_to_tokens(self, token_id: int) -> str: ...
    def get_vocab(self) -> dict[str, int]: ...
    def get_added_vocab(self) -> dict[str, int]: ...
    def apply_chat_template(self, conversation: Any, **options: Any) -> Any: ...


def encode(tokenizer: Tokenizer, text: Any, add_special_tokens: bool = True) -> list[int]:
    if not isinstance(text, str):
        checks.reject("A prompt's text", "a string", text)
    if not require_unicode(text):  # some tokenizers would turn it into a lone start token
        return []
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What `add_special_tokens` puts before a text, and after it."""
    bare, whole = encode(tokenizer, "a", add_special_tokens=False), encode(tokenizer, "a")
    start = whole.index(bare[0])
    return whole[:start], whole[start + len(bare) :]


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt is not valid Unicode at character {error.start}.") from None
    return text
