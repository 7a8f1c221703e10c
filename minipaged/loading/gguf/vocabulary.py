"""The vocabulary in a GGUF file's metadata, checked."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from minipaged import checks

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of token
PREFIX = "tokenizer.ggml."
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says otherwise


class Vocabulary:
    """A key is named here without its prefix."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.tokens: list[str] = self.list_of("tokens", str)
        self.types: list[int] = [NORMAL] * len(self.tokens)
        if self.get("token_type") is not None:
            self.types = self.for_each_token("token_type", int)
        if strange := set(self.types) - set(range(NORMAL, BYTE + 1)):
            checks.reject(f"Each of {PREFIX}token_type", "from 1 to 6", min(strange))

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(PREFIX + key, default)

    def flag(self, key: str, default: bool) -> bool:
        checks.flag(PREFIX + key, self.get(key, default))
        return self.get(key, default)

    def list_of(self, key: str, *kinds: type) -> list[Any]:
        items = self.get(key)
        if not isinstance(items, list) or not set(map(type, items)) <= set(kinds):
            checks.reject(PREFIX + key, f"a list of {kinds[0].__name__}", items)
        return items

    def for_each_token(self, key: str, *kinds: type) -> list[Any]:
        items = self.list_of(key, *kinds)
        if len(items) != len(self.tokens):
            raise ValueError(f"{PREFIX}{key} has {len(items)} items for {len(self.tokens)} tokens.")
        return items

    def id_of(self, role: str) -> int | None:
        """The token that the file names as "bos", "eos" and so on."""
        key, defaults = (
            f"{role}_token_id",
            SENTENCEPIECE_IDS if self.get("model") == "llama" else {},
        )
        token_id = self.get(key, defaults.get(role))
        if token_id is None:
            return None
        return checks.integer(PREFIX + key, token_id, 0, len(self.tokens) - 1)

    def ids_by_text(self) -> dict[str, int]:
        """Without the unused tokens at the end, which only pad the embedding to a round size."""
        named = {self.id_of(role) for role in ("bos", "eos", "eot", "eom")}
        size = len(self.tokens)
        while size and self.types[size - 1] == UNUSED and size - 1 not in named:
            size -= 1
        if not size:
            raise ValueError("it has no tokens.")
        texts = [text or f"[EMPTY_{i}]" for i, text in enumerate(self.tokens[:size])]
        "".join(texts).encode()  # raises if one is not valid Unicode
        ids = {text: i for i, text in enumerate(texts)}
        if len(ids) < size:  # llama.cpp refuses this too
            raise ValueError(f"the token {Counter(texts).most_common(1)[0][0]!r} has two ids.")
        return ids


@contextmanager
def advise_on_failure() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"Cannot use the tokenizer in this GGUF file: {error} "
            "Name the model that the file was made from with tokenizer=... (--tokenizer)."
        ) from error
