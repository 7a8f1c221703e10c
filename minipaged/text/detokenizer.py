"""Tokens to text, one token at a time.

Decoding a token by itself is wrong in two ways. A character may span several tokens, and
SentencePiece drops the space at the start of whatever it decodes. So each token is decoded
together with a few before it, and the new text is the difference.
"""

import functools
from collections.abc import Callable
from typing import Any

from minipaged.text.tokenizer import Tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"  # how the bytes of an unfinished character decode
LOOK_BACK = 16  # tokens; a character has at most four
LONGEST_WINDOW = 4  # tokens; each costs time to decode, and so does shortening the window


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool, is_text: bool
    ) -> None:
        """`is_text`: the prompt came as a string, so it cannot end in half a character."""
        self._decode = decoder(tokenizer, skip_special_tokens)
        self._window, text = self._context(prompt)
        self._num_shown = len(text if is_text else text.rstrip(BROKEN))  # characters of the window
        self._num_settled = len(self._window) if self._num_shown == len(text) else 0  # its tokens

    def append(self, token_id: int) -> str:
        """The whole characters that this token adds."""
        self._window.append(token_id)
        text = self._decode(self._window)
        new = text.rstrip(BROKEN)[self._num_shown :]
        self._num_shown += len(new)
        if not text.endswith(BROKEN):
            if len(self._window) > LONGEST_WINDOW:
                self._window, text = self._context(self._window)
                self._num_shown = len(text)
            self._num_settled = len(self._window)
        return new

    def flush(self) -> str:
        """What is left when no more tokens will come: the marks of an unfinished character."""
        tail = self._decode(self._window[self._num_settled :])
        return tail[len(tail.rstrip(BROKEN)) :]

    def _context(self, token_ids: list[int]) -> tuple[list[int], str]:
        """The shortest ending that starts with a whole character, and its text."""
        for count in range(1, min(len(token_ids), LOOK_BACK) + 1):
            text = self._decode(token_ids[-count:])
            if text and not text.startswith(BROKEN):
                return token_ids[-count:], text
        return token_ids[:], self._decode(token_ids)


def decode(tokenizer: Tokenizer, token_ids: list[int], skip_special_tokens: bool) -> str:
    return decoder(tokenizer, skip_special_tokens)(token_ids)


def decoder(tokenizer: Tokenizer, skip_special_tokens: bool) -> Callable[[list[int]], str]:
    """The result runs for every token, and Transformers' own `decode` would triple its time."""
    backend = tokenizer.backend_tokenizer if _decodes_in_rust(type(tokenizer)) else None
    attributes = vars(tokenizer)  # a program may give its tokenizer a `decode` of its own

    def to_text(token_ids: list[int]) -> str:
        if backend is not None and "decode" not in attributes:
            return backend.decode(token_ids, skip_special_tokens)
        # The clean-up would rewrite text that has already been shown.
        return tokenizer.decode(
            token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    return to_text


@functools.cache
def _decodes_in_rust(kind: Any) -> bool:
    """Whether a class leaves all of decoding to the `tokenizers` library."""
    from transformers import PreTrainedTokenizerFast as Fast

    return issubclass(kind, Fast) and (kind.decode, kind._decode) == (Fast.decode, Fast._decode)
