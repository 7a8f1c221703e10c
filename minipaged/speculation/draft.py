"""A draft: the tokens guessed for one sequence in one step, and how they are verified.

    the pass computes   sat   on    the   rug      the newest token, then three draft tokens
    the sampler draws   on    the   mat   and      one token from each row of logits
    the answer gains    on    the   mat            "and" would follow "rug", so it is dropped

A draw depends only on its logits, the seed and the position. If a draw equals the draft token at
its position, the next row of logits is the one that the next step would have computed. So the kept
tokens are those of an engine that does not speculate, greedy or not. That is exact where logits do
not depend on the batch. On other back ends, a near tie may fall the other way, as in any batch.
"""

import copy
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from minipaged.engine.choices import Choice
from minipaged.engine.constrained import ConstrainedChoice
from minipaged.sampling.sampler import Sample
from minipaged.sequence import Sequence


class Guess(NamedTuple):
    token_id: int
    kind: Hashable  # guesses of one kind are right about equally often
    prior: float  # how often, until the sequence has a record of its own


class Draft:
    """While the step is executed, it stands in for its choice."""

    def __init__(self, choice: Choice, most_tokens: int) -> None:
        self.request, self.sequence = choice.request, choice.sequence
        self.num_known = len(choice.sequence)
        self.most_tokens = most_tokens
        self.token_ids: list[int] = []
        self.chance = 1.0  # that all of them are accepted
        self.choices = [choice]  # as it would be after 0, 1, 2... of them: its penalties and mask

    def __len__(self) -> int:
        return len(self.token_ids)

    def append(self, token_id: int, chance: float, choice: Choice) -> None:
        self.token_ids.append(token_id)
        self.chance *= chance
        self.choices.append(choice)

    def row_at(self, position: int) -> Any:
        return self.choices[position + 1 - self.num_known].row_at(position)

    def verify(self, samples: list[Sample]) -> list[Sample]:
        """The samples up to the first that differs from the draft. That one is right too."""
        accepted = common_length(self.token_ids, [sample.token_id for sample in samples])
        return samples[: accepted + 1]


class Proposer(Hashable, Protocol):
    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        """The next token of each draft, where it has one to offer."""

    def seconds(self, num_drafts: int) -> float:
        """About how long `guess` takes."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""


def room_for_draft(choice: Choice) -> int:
    """The most tokens that may be guessed for it."""
    # A logits processor may have state, so it must not see tokens that get rejected.
    processors = choice.request.params.logits_processors or ()
    may_guess = all(getattr(each, "ignores_history", False) for each in processors)
    if not (choice.num_generated and may_guess):
        return 0
    return choice.request.max_length - len(choice.sequence) - 1  # the step draws one token more


def assuming(choice: Choice, token_id: int) -> Choice | None:
    """A copy that draws as it would after this token. None if no token could follow that."""
    if token_id in choice.request.end_token_ids:
        return None
    ahead = copy.copy(choice)
    if choice.counts:
        ahead.counts = choice.counts.assuming(token_id)
    if isinstance(ahead, ConstrainedChoice):
        constraint = ahead.constraint.assuming(token_id)
        if constraint is None:
            return None
        ahead.constraint = constraint
    return ahead


def common_length(first: list[int], second: list[int]) -> int:
    """The length of their common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
