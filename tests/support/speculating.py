"""Engines that speculate whatever the clock says, and proposers whose guesses a test chooses."""

import random

from minipaged.speculation.costs import PassTime
from minipaged.speculation.draft import Guess
from minipaged.speculation.draft_model import DraftModelProposer
from support.harness import harsh_llm
from support.kernel_checks import fill_with_nan
from support.tiny import VOCAB_SIZE

NGRAM = {"method": "ngram"}


class Scripted:
    """Its guesses are "right", "wrong", or right at "random" two times in three."""

    def __init__(self, expected_tokens, mode):
        self.expected_tokens, self.mode, self.rng = expected_tokens, mode, random.Random(0)

    def guess(self, drafts):
        return list(map(self.guess_one, drafts))

    def guess_one(self, draft):
        choice = draft.choices[0]
        rest = self.expected_tokens(choice)[choice.num_generated + len(draft) :]
        if not rest:
            return None
        is_right = self.mode == "right" or (self.mode == "random" and self.rng.random() < 2 / 3)
        # Each is of a new kind, so that no record of failures holds it back.
        return Guess(rest[0] if is_right else (rest[0] + 1) % VOCAB_SIZE, object(), 1.0)

    def seconds(self, num_drafts):
        return 0.0

    def forget(self, sequence):
        pass


def with_free_rows(llm):
    """It also notes each step's drafts, and fills a draft model's pool with NaN."""
    speculator, llm.drafts = llm.engine.speculator, []
    speculator.pass_time = PassTime(1.0, 0.0)
    for proposer in speculator.proposers:
        if isinstance(proposer, DraftModelProposer):
            proposer.pass_time, proposer.target_seconds = PassTime(0.001, 0.0), 1.0
            for array in proposer.runner.mover.pools:
                fill_with_nan(array)
    llm.engine.listeners.append(
        lambda event: llm.drafts.append([list(chunk.draft_ids) for chunk in event.chunks])
    )
    return llm


def speculating_llm(model, config=NGRAM, **options):
    return with_free_rows(harsh_llm(model, speculative_config=config, **options))


def record_guesses(llm):
    """A list that gains, for each guess of the draft model, the tokens before it and its logits."""
    (proposer,) = (p for p in llm.engine.speculator.proposers if isinstance(p, DraftModelProposer))
    draw, guesses = proposer._draw, []

    def recorded_draw(drafts, logits):
        contexts = [draft.sequence.token_ids + draft.token_ids for draft in drafts]
        guesses.extend(zip(contexts, logits.clone(), strict=True))
        return draw(drafts, logits)

    proposer._draw = recorded_draw
    return guesses


def scripted_llm(model, expected_tokens, mode="right", most=15, **options):
    """`expected_tokens` is an answer, or a function from a choice to its answer."""
    llm = speculating_llm(model, NGRAM | {"num_speculative_tokens": most}, **options)
    find = expected_tokens if callable(expected_tokens) else lambda _: expected_tokens
    llm.engine.speculator.proposers = [Scripted(find, mode)]
    return llm


def answers_in(results):
    """For `Scripted`: what an earlier run wrote. The prompts must differ."""
    by_prompt = {tuple(result.prompt_token_ids): result.outputs for result in results}
    return lambda choice: by_prompt[tuple(choice.request.prompt_token_ids)][choice.index].token_ids


def assert_accepted_and_rejected(llm):
    stats = llm.engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens and stats.used_blocks == 0, stats
