"""A request with a grammar, `allowed_token_ids` or `bad_words`: its choices draw through a mask."""

from dataclasses import dataclass

from minipaged import checks
from minipaged.engine.choices import Choice, Request
from minipaged.sampling.constraint import Constraint, ConstraintError, MaskRules
from minipaged.sampling.grammar import GrammarCompiler
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.sampler import SamplingRow
from minipaged.sampling.structured import lark_of
from minipaged.text.tokenizer import Tokenizer, encode


@dataclass(eq=False, kw_only=True)
class ConstrainedRequest(Request):
    mask_rules: MaskRules

    def new_choice(self, index: int) -> Choice:
        return ConstrainedChoice(self, index)


class ConstrainedChoice(Choice):
    def __init__(self, request: ConstrainedRequest, index: int) -> None:
        super().__init__(request, index)
        self.constraint = Constraint(request.mask_rules)
        self.text.may_end_as = self.constraint.accepts

    def rule_out_tokens(self, row: SamplingRow) -> None:
        row.bitmask = self.constraint.bitmask()  # it knows about `min_tokens` too

    def is_end_token(self, token_id: int) -> bool:
        """Until the text is a whole answer, a stop token is ordinary text to the grammar."""
        return super().is_end_token(token_id) and self.constraint.is_satisfied

    def finish_if_no_token_can_follow(self) -> None:
        is_last = len(self.sequence) >= self.request.max_length
        try:
            is_whole = self.constraint.advance(self.sequence.token_ids[-1], is_last)
        except ConstraintError as error:
            return self.flush_and_finish("error", str(error))
        if is_whole:
            self.flush_and_finish("stop")
        else:
            super().finish_if_no_token_can_follow()

    def flush_and_finish(self, finish_reason: str, stop_reason: int | str | None = None) -> None:
        """Every way to "stop" comes through here. A failure ends this answer and no other."""
        self.constraint.release()
        self.text.flush()
        if finish_reason == "stop":
            try:
                self.constraint.rules.check_answer(self.text.visible)
            except ValueError as error:
                finish_reason, stop_reason = "error", str(error)
        self.finish(finish_reason, stop_reason)


def make_mask_rules(
    params: SamplingParams,
    end_token_ids: frozenset[int],
    tokenizer: Tokenizer | None,
    grammars: GrammarCompiler,
    vocab_size: int,
) -> MaskRules:
    grammar = None
    if params.structured_outputs:
        grammar = grammars.compile(lark_of(params.structured_outputs))
    bad_words = []
    for word in params.bad_words or ():
        assert tokenizer is not None  # the validator has required it
        for text in (word.lstrip(), " " + word.lstrip()):  # it has other tokens after a space
            if token_ids := encode(tokenizer, text, False):
                checks.integer("A token id in bad_words", max(token_ids), 0, vocab_size - 1)
                bad_words.append(token_ids)
    return MaskRules(params, grammar, bad_words, end_token_ids, vocab_size)
