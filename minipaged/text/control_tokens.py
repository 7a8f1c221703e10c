"""Keeping text from becoming control tokens.

A tokenizer turns `<|im_end|>` into the token that ends a turn wherever it finds those characters,
so a user could end their turn and write the system's. We put a mark inside each such spelling, and
tokenise the two sides apart. No token spans a cut, so the model reads the same characters as text.
A prompt with no mark is tokenised whole, as Transformers does it.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Finder

from minipaged.text.tokenizer import Tokenizer, added_around, encode, require_unicode

CUT = "\ud800"  # half a surrogate pair, which valid text never holds


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, markup: str = "") -> None:
        """`markup` is text, such as a chat template, whose tags count as control tokens too."""
        added = tokenizer.added_tokens_decoder.values()
        controls = [token for token in added if token.special or _is_tag(token.content, markup)]
        # A tokenizer that knows only these finds them just where the real one would.
        self._finder = Finder(models.WordLevel({"": 0}, unk_token=""))
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            self._finder.normalizer = backend.normalizer
        self._finder.add_tokens([AddedToken(t.content, normalized=t.normalized) for t in controls])
        # Some templates delete a word such as /no_think from a message, which joins its neighbours.
        self._deleted = re.findall(r"""replace\(\s*["']([^"']+)["']\s*,\s*(?:""|'')""", markup)
        # Others write a key as a tag: '<' ~ key ~ '>'.
        self._builds_tags = re.search(r"""</?(?:["']\s*[~+]|\{\{)""", markup) is not None

    def shield(self, value: Any) -> Any:
        """A copy of a string, or of JSON, with a cut in every control token that it spells."""
        if isinstance(value, str):
            return self._shield_string(value, "")
        if isinstance(value, Mapping):
            return {self._shield_key(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield(item) for item in value]
        return value

    def _shield_key(self, key: Any) -> Any:
        if not (isinstance(key, str) and self._builds_tags):
            return self.shield(key)
        return max((self._shield_string(key, before) for before in ("<", "</")), key=len)

    def _shield_string(self, text: str, before: str) -> str:
        """The template may write `before` in front of it, and may end a tag right after it."""
        shielded = self.shield_parts([(before, True), (text, False), (">", True)])[len(before) : -1]
        self._refuse_hidden_tokens(shielded)
        return shielded

    def shield_parts(self, parts: Iterable[tuple[str, bool]]) -> str:
        """Join (text, is_trusted) parts. Only a token that lies within trusted text stays whole."""
        parts = [(text, is_trusted) for text, is_trusted in parts if text]
        whole = require_unicode("".join(text for text, _ in parts))
        ends = list(accumulate(len(text) for text, _ in parts))

        def is_trusted(start: int, end: int) -> bool:
            first, last = bisect_right(ends, start), bisect_right(ends, end - 1)
            return all(trusted for _, trusted in parts[first : last + 1])

        cuts: set[int] = set()
        characters = list(whole) if self._find(whole) else []
        # A token may hide a shorter one, so each is spoiled, and we look again.
        while spans := [span for span in self._find("".join(characters)) if not is_trusted(*span)]:
            for start, end in spans:
                if end - start < 2 or end - 1 in cuts:
                    raise ValueError(f"The text holds {whole[start:end]!r}, a control token.")
                cuts.add(end - 1)
                characters[end - 1] = "?"
        return CUT.join(whole[a:b] for a, b in pairwise([0, *sorted(cuts), len(whole)]))

    def _refuse_hidden_tokens(self, shielded: str) -> None:
        text = shielded
        for word in self._deleted:
            text = text.replace(word, "")
        if text != shielded and self._find(text.replace(CUT, "?")):
            raise ValueError("The chat template would turn a message's text into a control token.")

    def _find(self, text: str) -> list[tuple[int, int]]:
        found = self._finder.encode(text)
        return [span for span, token_id in zip(found.offsets, found.ids, strict=True) if token_id]


def _is_tag(token: str, markup: str) -> bool:
    """Other added tokens are ordinary text, such as runs of spaces or `<table>`."""
    if re.fullmatch(r"<[|｜].+[|｜]>", token):
        return True
    return re.fullmatch(r"[<\[].+[>\]]", token) is not None and token in markup


def unshielded(text: str) -> str:
    return text.replace(CUT, "")


def encode_shielded(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    first, *rest = text.split(CUT)
    token_ids = encode(tokenizer, first, add_special_tokens=False)
    if rest:
        # SentencePiece puts a space before a text. So each piece follows a newline, which we drop.
        newline = encode(tokenizer, "\n", add_special_tokens=False)
        pieces = [f"\n{piece}" for piece in rest]
        for ids in tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]:
            token_ids += ids[len(newline) :] if ids[: len(newline)] == newline else ids
    if not (add_special_tokens and token_ids):
        return token_ids
    before, after = added_around(tokenizer)
    return [*before, *token_ids, *after]
