"""The mask of one answer: the tokens that its grammar, `allowed_token_ids` and `bad_words` leave.

The next mask is made when a token is committed. So executing a step changes nothing here, a
preempted answer keeps its place, and a grammar that fails harms only its own answer.

A set of tokens is a Python integer with one bit for each token, so `&` intersects two sets.
"""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from minipaged.sampling import worker
from minipaged.sampling.grammar import Grammar
from minipaged.sampling.json_schema import CHECK_SECONDS
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.structured import check_of
from minipaged.sampling.trial import explain

# Masks and final checks run between steps, so every request waits for them. A usual one takes
# under 1 ms. A request earns processor time with each token, and may save a little for a hard one.
SECONDS_PER_MASK, MOST_SAVED_SECONDS = 0.02, 2.0
# Drafts' masks have a smaller account of their own. While it is overdrawn, there are no drafts.
DRAFT_SECONDS_PER_TOKEN, MOST_DRAFT_SECONDS = 0.002, 0.05


class ConstraintError(ValueError):
    """A grammar that compiled has failed in the middle of an answer."""


class MaskRules:
    """What all of a request's answers share."""

    def __init__(
        self,
        params: SamplingParams,
        grammar: Grammar | None,
        bad_words: list[list[int]],
        end_token_ids: Collection[int],
        vocab_size: int,
    ) -> None:
        self.grammar, self.vocab_size, self.min_tokens = grammar, vocab_size, params.min_tokens
        self.check = check_of(params.structured_outputs) if params.structured_outputs else None
        self.ends = _bits_of([token_id for token_id in end_token_ids if token_id < vocab_size])
        # A bad word's last token is banned whenever the output ends with the ones before it.
        self.banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *before, last in bad_words:
            self.banned_after[tuple(before)].append(last)
        always_banned = self.banned_after.pop((), [])
        self.prefix_lengths = set(map(len, self.banned_after))

        always_banned += [i for i, bias in (params.logit_bias or {}).items() if bias == -math.inf]
        listed = params.allowed_token_ids
        self.allowed = _bits_of(listed) if listed else (1 << vocab_size) - 1
        self.allowed &= ~_bits_of(always_banned)
        self._saved_seconds, self.draft_seconds = MOST_SAVED_SECONDS, MOST_DRAFT_SECONDS

    def charge_for_mask(self, seconds: float) -> None:
        self.draft_seconds = min(self.draft_seconds + DRAFT_SECONDS_PER_TOKEN, MOST_DRAFT_SECONDS)
        earned = self._saved_seconds + SECONDS_PER_MASK
        self._saved_seconds = min(earned, MOST_SAVED_SECONDS) - seconds

    def require_time(self) -> None:
        """Once the account is overdrawn, none of the request's answers may use any more."""
        if self._saved_seconds < 0:
            raise ConstraintError(
                f"The constraint failed: it takes over {1000 * SECONDS_PER_MASK:.0f} ms a token. "
                "Lower its repeat counts, or leave only one way for a text to match it."
            )

    def check_answer(self, text: str) -> None:
        """Raises a ValueError if a whole answer breaks a rule that the masks could not enforce."""
        if self.check is None:
            return
        self.require_time()
        start = worker.processor_time()
        try:
            with worker.time_limit(CHECK_SECONDS):  # for all of a reply's tool calls together
                self.check(text)
        finally:
            self._saved_seconds -= worker.processor_time() - start


class Constraint:
    def __init__(self, rules: MaskRules) -> None:
        self.rules = rules
        self.is_satisfied = True  # the text so far is a whole answer, so it may end here
        self._is_complete = False  # and the grammar allows no more of it
        self._output: list[int] = []
        self._matcher: Any = None  # copied at the first token, so a waiting answer holds none
        self._text_matcher: Any = None
        self._matched_text = ""
        self._update(rules.grammar.first_bitmask if rules.grammar else None)

    def bitmask(self) -> bytes:
        """The tokens that may come next."""
        return self._allowed.to_bytes(math.ceil(self.rules.vocab_size / 8), "little")

    def advance(self, token_id: int, is_last: bool, is_draft: bool = False) -> bool:
        """Returns whether the answer is whole and ends here, with no end token."""
        self._output.append(token_id)
        if self.rules.grammar is None:
            self._update(None)
            return False
        self.rules.require_time()
        start = time.thread_time()
        self._matcher = self._matcher or self.rules.grammar.matcher.deep_copy()
        self._matcher.consume_token(token_id)
        bitmask = self._matcher.compute_bitmask()
        if not is_draft:
            self.rules.charge_for_mask(time.thread_time() - start)
        if self._matcher.is_error():
            raise ConstraintError(f"The constraint failed: {explain(self._matcher.get_error())}")
        self._update(bitmask)
        # `min_tokens` or `ignore_eos` may leave no end token to draw, and `max_tokens` no room.
        has_nothing_to_draw = self.is_satisfied and not self._allowed
        return has_nothing_to_draw or (is_last and self._is_complete)

    def assuming(self, token_id: int) -> "Constraint | None":
        """A copy that has advanced by a draft token. None if the draft should stop before it."""
        if not (self._allowed >> token_id) & 1 or self.rules.draft_seconds < 0:
            return None
        start, ahead = time.thread_time(), copy.copy(self)
        ahead._output = list(self._output)
        ahead._matcher = self._matcher and self._matcher.deep_copy()
        try:
            return None if ahead.advance(token_id, is_last=False, is_draft=True) else ahead
        except ConstraintError:  # if the token is really drawn, its commit meets the error again
            return None
        finally:
            if self.rules.grammar:
                self.rules.draft_seconds -= time.thread_time() - start

    def _update(self, grammar_bitmask: bytes | None) -> None:
        rules, allowed = self.rules, self.rules.allowed
        for length in rules.prefix_lengths:
            if banned := rules.banned_after.get(tuple(self._output[-length:])):
                allowed &= ~_bits_of(banned)
        may_end = allowed & rules.ends if len(self._output) >= rules.min_tokens else 0

        if rules.grammar and grammar_bitmask:
            by_grammar = int.from_bytes(grammar_bitmask, "little")
            end_of_grammar = 1 << rules.grammar.vocabulary.eos_token
            self.is_satisfied = bool(by_grammar & end_of_grammar)
            self._is_complete = by_grammar == end_of_grammar
            allowed &= by_grammar & ~end_of_grammar
        if self.is_satisfied:  # until then, a stop token is ordinary text to the grammar
            allowed = (allowed & ~rules.ends) | may_end
        self._allowed = allowed

    def accepts(self, text: str) -> bool:
        """Whether a stop string may cut the answer to this text. Calls go from short to long."""
        if (grammar := self.rules.grammar) is None:
            return True
        if not text.startswith(self._matched_text):
            return False
        self._text_matcher = self._text_matcher or grammar.matcher.deep_copy()
        new, self._matched_text = text[len(self._matched_text) :], text
        self._text_matcher.consume_tokens(grammar.vocabulary.tokenize_str(new))
        return not self._text_matcher.is_error() and self._text_matcher.is_accepting()

    def release(self) -> None:
        """A finished request may be kept for long, and a matcher can take megabytes."""
        self._matcher = self._text_matcher = None


def _bits_of(token_ids: Collection[int]) -> int:
    is_listed = np.bincount(np.fromiter(token_ids, np.int64)) > 0
    return int.from_bytes(np.packbits(is_listed, bitorder="little").tobytes(), "little")
