"""Single tokens as text or bytes, for log-probabilities and pictures."""

import functools
import re
from weakref import WeakKeyDictionary

from minipaged.outputs import Logprob, Logprobs
from minipaged.text.detokenizer import BROKEN, Detokenizer, decode
from minipaged.text.tokenizer import Tokenizer

# Weak, so that it keeps no tokenizer alive.
_token_texts: WeakKeyDictionary[Tokenizer, dict[int, str]] = WeakKeyDictionary()


def token_text(tokenizer: Tokenizer, token_id: int) -> str:
    """One token as it reads inside a text: decoding it twice shows any space that was dropped."""
    texts = _token_texts.setdefault(tokenizer, {})
    if token_id not in texts:
        once, twice = decode(tokenizer, [token_id], False), decode(tokenizer, [token_id] * 2, False)
        texts[token_id] = " " + once if twice == f"{once} {once}" else once
    return texts[token_id]


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """Unlike its text, these can be part of a character."""
    if BROKEN not in (text := token_text(tokenizer, token_id)):
        return text.encode()
    piece = tokenizer.convert_ids_to_tokens(token_id)
    if single := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):  # SentencePiece's byte fallback
        return bytes.fromhex(single[1])
    byte_of = _byte_level_alphabet()
    return bytes(map(byte_of.__getitem__, piece)) if set(piece) <= byte_of.keys() else text.encode()


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's way of writing each byte as a printable character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


def with_token_texts(tokenizer: Tokenizer | None, logprobs: Logprobs) -> Logprobs:
    if tokenizer is None:
        return logprobs
    return {
        token_id: Logprob(entry.logprob, entry.rank, token_text(tokenizer, token_id))
        for token_id, entry in logprobs.items()
    }


def token_labels(tokenizer: Tokenizer | None, token_ids: list[int]) -> list[str]:
    """A label for each token, for pictures. A token that finishes no character is an ellipsis."""
    if tokenizer is None:
        return [str(token_id) for token_id in token_ids]
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False, is_text=True)
    return [detokenizer.append(token_id).replace("\n", "\\n") or "…" for token_id in token_ids]
