"""Which tokenizer a model gets, and how a prompt is encoded."""

from typing import Any, Protocol

from minipaged import checks
from minipaged.checks import explain_failure
from minipaged.models.source import Source


class Tokenizer(Protocol):
    """The part of a Transformers tokenizer that the engine uses."""

    chat_template: Any
    backend_tokenizer: Any  # most classes have one
    added_tokens_decoder: Any

    def __hash__(self) -> int: ...
    def __len__(self) -> int: ...
    def encode(self, text: str, **options: Any) -> list[int]: ...
    def decode(self, token_ids: list[int], **options: Any) -> str: ...
    def get_vocab(self) -> dict[str, int]: ...
    def get_added_vocab(self) -> dict[str, int]: ...
    def apply_chat_template(self, conversation: Any, **options: Any) -> Any: ...


def encode(tokenizer: Tokenizer, text: Any, add_special_tokens: bool = True) -> list[int]:
    if not isinstance(text, str):
        checks.reject("A prompt's text", "a string", text)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt is not valid Unicode at character {error.start}.") from None
    if not text:  # some tokenizers would turn it into a lone start token
        return []
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def load_tokenizer(source: Source) -> Tokenizer:
    from transformers import AutoTokenizer

    from minipaged.text.sentencepiece import SentencePieceTokenizer, find_bare_model

    with explain_failure(f"Cannot load the tokenizer of {source.name!r}"):
        if model_file := find_bare_model(source):
            return SentencePieceTokenizer.from_pretrained(
                source.name, vocab_file=str(model_file), **source.options
            )
        tokenizer = AutoTokenizer.from_pretrained(source.name, **source.options)
    # Given no tokenizer files, Transformers builds an empty tokenizer rather than failing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(
            f"{source.name!r} has no tokenizer files. Pass tokenizer=..., or "
            "skip_tokenizer_init=True to work with token ids."
        )
    tokenizer.encode("a")  # the first call may reset its padding, which two threads must not do
    return tokenizer
