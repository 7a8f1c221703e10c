"""From a request's grammar, `allowed_token_ids` and `bad_words` to the rules of its masks."""

from minipaged import checks
from minipaged.sampling.constraint import MaskRules
from minipaged.sampling.grammar import GrammarCompiler
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.structured import lark_of
from minipaged.text.tokenizer import Tokenizer, encode


def make_mask_rules(
    params: SamplingParams,
    end_token_ids: frozenset[int],
    tokenizer: Tokenizer | None,
    grammars: GrammarCompiler,
    vocab_size: int,
) -> MaskRules | None:
    if not (params.structured_outputs or params.allowed_token_ids or params.bad_words):
        return None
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
