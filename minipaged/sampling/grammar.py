"""Compiling grammars with llguidance. It runs on the caller's thread, before a request is queued.

llguidance is imported on first use, so the rest of the engine runs without it.
"""

import copy
import threading
from typing import Any, NamedTuple

from minipaged import checks
from minipaged.sampling import trial, worker
from minipaged.sampling.cache import LARGE_TEXT, TextCache

# llguidance needs an end token. It gets one of its own, since a request can have none, or many.
END_OF_GRAMMAR = "<|end of grammar|>"


class Grammar(NamedTuple):
    """Shared by all the requests that use it. Each answer works on a copy of `matcher`."""

    matcher: Any  # an `LLMatcher` that has read nothing
    first_bitmask: bytes  # a bit for each token that an answer may begin with
    vocabulary: Any  # an `LLTokenizer`

    def may_begin_with(self, text: str) -> bool:
        tokens = [token for character in text for token in self.vocabulary.tokenize_str(character)]
        return self.matcher.deep_copy().try_consume_tokens(tokens) == len(tokens)


class GrammarCompiler:
    """For one tokenizer, and any number of threads."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary, self._lock = None, threading.Lock()
        self._cache = TextCache(lambda lark: _compile(self.vocabulary(), lark))

    def compile(self, lark: str) -> Grammar:
        return self._cache(lark)

    def vocabulary(self) -> Any:
        """Every token's bytes, in a trie. The first call takes about a second."""
        with self._lock:
            if self._vocabulary is None:
                with checks.explain_failure("Structured output cannot use this tokenizer"):
                    self._vocabulary = _read_vocabulary(self._tokenizer, self._vocab_size)
            return self._vocabulary


def _read_vocabulary(tokenizer: Any, vocab_size: int) -> Any:
    from llguidance import LLTokenizer

    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("it needs one with a tokenizer.json.")
    backend = copy.copy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    backend.add_special_tokens([END_OF_GRAMMAR])
    end = backend.token_to_id(END_OF_GRAMMAR)
    return LLTokenizer(backend.to_str(), n_vocab=max(vocab_size, end + 1), eos_token=end)


def _compile(vocabulary: Any, lark: str) -> Grammar:
    if len(lark) > LARGE_TEXT:  # it might crash this process, or take minutes
        with trial.compile_limit():
            worker.run(trial.error_of, lark)
    matcher = trial.new_matcher(vocabulary, lark)
    first_bitmask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(f"The constraint cannot be enforced: {trial.explain(matcher.get_error())}")
    return Grammar(matcher, first_bitmask, vocabulary)
