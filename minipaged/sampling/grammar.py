"""Compiling grammars with llguidance. It runs on the caller's thread, before a request is queued.

llguidance is imported on first use, so the rest of the engine runs without it.
"""

import copy
import functools
import re
import subprocess
import sys
import threading
from typing import Any, NamedTuple

from minipaged import checks
from minipaged.sampling.sampler import NoTokenAllowedError

LARGE_GRAMMAR = 4000  # characters
CACHED_SMALL, CACHED_LARGE = 64, 16
TRIAL_SECONDS = 5

# By default, where only one text can follow, llguidance allows only the tokens that the tokenizer
# would cut it into. That fails if they are special or banned, and is slow if the text is long.
NO_FORCING = '\n%llguidance {"no_forcing": true}'
# llguidance needs an end token. It gets one of its own, since a request can have none, or many.
END_OF_GRAMMAR = "<|end of grammar|>"

# A long chain of rules can overflow llguidance's stack, which kills the process. This program
# compiles a grammar on a small stack. If that survives, so will our own threads.
_TRIAL = """
import sys, threading, llguidance
threading.stack_size(2**20)
lark = sys.stdin.buffer.read().decode()
def first_mask():
    llguidance.LLMatcher.validate_grammar(lark)
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), lark, log_level=0).compute_bitmask()
threading.Thread(target=first_mask).start()
"""


class ConstraintError(NoTokenAllowedError):
    """A grammar that compiled has failed in the middle of an answer."""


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
        self._small = functools.lru_cache(CACHED_SMALL)(_compile)
        self._large = functools.lru_cache(CACHED_LARGE)(_compile)

    def compile(self, lark: str) -> Grammar:
        cached = self._large if len(lark) > LARGE_GRAMMAR else self._small
        return cached(self.vocabulary(), lark + NO_FORCING)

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
    from llguidance import LLMatcher, LLParserLimits

    if len(lark) > LARGE_GRAMMAR:
        _try_in_another_process(lark)
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    first_bitmask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(f"The constraint cannot be enforced: {explain(matcher)}")
    return Grammar(matcher, first_bitmask, vocabulary)


def _try_in_another_process(lark: str) -> None:
    """A long chain of rules overflows llguidance's stack, which kills the process that it is in."""
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        subprocess.run(
            command, input=lark.encode(), capture_output=True, timeout=TRIAL_SECONDS, check=True
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"The constraint takes over {TRIAL_SECONDS} seconds to compile.") from None
    except subprocess.CalledProcessError:
        raise ValueError(
            "The constraint is too deep to compile: it has too long a chain of references, rules "
            "or optional properties."
        ) from None


def explain(matcher: Any) -> str:
    """A matcher's error in one line, without the excerpt of the grammar that follows it."""
    message = re.split(r"\n +\d+ \| |\n<non-verbose/>", matcher.get_error())[0]
    message = re.sub(r"^.*failed to compile JSON schema: ", "", message)
    if message.startswith("NoExtension"):
        return "no text satisfies it."
    if re.match("panic|lexer error: too many|lexer precomputation", message):
        return "a pattern is too complex. Lower its repeat counts."
    if message.startswith("oneOf"):  # its own advice is an option that we refuse
        return "the branches of a oneOf may overlap. Use anyOf."
    return " ".join(message.split())[:400]
