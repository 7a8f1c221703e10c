"""Trying a grammar on llguidance without a model's tokenizer, and wording llguidance's errors."""

import functools
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from minipaged.sampling import worker

COMPILE_SECONDS = 5  # of processor time
# Ten times the parser's defaults, which a wide object exceeds. `constraint.py` limits its time.
MOST_ITEMS_IN_ROW, MOST_ITEMS_IN_STEP = 20_000, 500_000

# By default, where only one text can follow, llguidance allows only the tokens that the tokenizer
# would cut it into. That fails if they are special or banned, and is slow if the text is long.
NO_FORCING = '\n%llguidance {"no_forcing": true}'


@contextmanager
def compile_limit() -> Iterator[None]:
    try:
        with worker.time_limit(COMPILE_SECONDS):
            yield
    except worker.OutOfTimeError:
        raise ValueError(
            f"The constraint takes over {COMPILE_SECONDS} seconds to compile."
        ) from None
    except worker.CrashError:
        raise ValueError(
            "The constraint is too deep to compile: it has too long a chain of references, rules "
            "or optional properties."
        ) from None


def new_matcher(vocabulary: Any, lark: str) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        max_items_in_row=MOST_ITEMS_IN_ROW, step_max_items=MOST_ITEMS_IN_STEP, verbose_errors=False
    )
    return LLMatcher(vocabulary, lark + NO_FORCING, log_level=0, limits=limits)


def error_of(lark: str) -> str:
    """llguidance's error, or "". For a worker: a long chain of rules overflows llguidance's stack,
    which kills the process. If this small stack is enough, those of the engine's threads are."""

    def first_mask() -> str:
        matcher = new_matcher(_byte_vocabulary(), lark)
        matcher.compute_bitmask()
        return matcher.get_error() if matcher.is_error() else ""

    threading.stack_size(2**20)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(first_mask).result()


@functools.cache
def _byte_vocabulary() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def explain(error: str) -> str:
    """A matcher's error in one line, without the excerpt of the grammar that follows it."""
    message = re.split(r"\n +\d+ \| |\n<non-verbose/>", error)[0]
    message = re.sub(r"^.*failed to compile JSON schema: ", "", message)
    if message.startswith("NoExtension"):
        return "no text satisfies it."
    if re.match("panic|lexer error: too many|lexer precomputation", message):
        return "a pattern is too complex. Lower its repeat counts."
    if message.startswith("oneOf"):  # in a Lark grammar's own `%json`
        return "the branches of a oneOf may overlap. Use anyOf."
    return " ".join(message.split())[:400]
