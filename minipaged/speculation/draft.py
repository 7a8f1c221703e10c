"""A draft: the tokens guessed for one sequence in one step, and how they are verified.

    the pass computes   sat   on    the   rug      the newest token, then three draft tokens
    the sampler draws   on    the   mat   and      one token from each row of logits
    the answer gains    on    the   mat            "and" would follow "rug", so it is dropped

A draw depends only on its logits, the seed and the position. If a draw equals the draft token at
its position, the next row of logits is the one that the next step would have computed. So the kept
tokens are those of an engine that does not speculate, greedy or not. That is exact where logits do
not depend on the batch. On other back ends, a near tie may fall the other way, as in any batch.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from minipaged.sampling.sampler import Sample
from minipaged.sequence import Sequence


class Draftable(Protocol):
    """What speculation needs from one of the engine's branches."""

    sequence: Sequence

    def most_draft_tokens(self) -> int: ...
    def assuming(self, token_id: int) -> "Draftable | None": ...
    def row_at(self, position: int) -> Any: ...


class Guess(NamedTuple):
    token_id: int
    kind: Hashable  # guesses of one kind are right about equally often
    prior: float  # how often, until the sequence has a record of its own


class Draft:
    def __init__(self, answer: Draftable, most_tokens: int) -> None:
        self.sequence = answer.sequence
        self.num_known = len(answer.sequence)
        self.most_tokens = most_tokens
        self.token_ids: list[int] = []
        self.chance = 1.0  # that all of them are accepted
        self.answers = [answer]  # as it would be after 0, 1, 2... of them: its penalties and mask

    def __len__(self) -> int:
        return len(self.token_ids)

    def append(self, token_id: int, chance: float, answer: Draftable) -> None:
        self.token_ids.append(token_id)
        self.chance *= chance
        self.answers.append(answer)

    def row_at(self, position: int) -> Any:
        return self.answers[position + 1 - self.num_known].row_at(position)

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


def common_length(first: list[int], second: list[int]) -> int:
    """The length of their common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
