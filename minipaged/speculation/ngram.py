"""N-gram lookup: find the newest tokens earlier in the context, and guess what followed them."""

from minipaged.sequence import Sequence
from minipaged.speculation.draft import Draft, Guess

# How often a guess is right after a match of 1, 2 to 3, 4 to 7, 8 to 15, and more tokens.
PRIORS = (0.2, 0.45, 0.7, 0.85, 0.95)


class NgramIndex:
    """Of one sequence. Each new token costs a few dictionary operations, whatever the context."""

    def __init__(self, shortest: int, longest: int) -> None:
        self.sizes = range(shortest, longest + 1)
        self.ends: dict[tuple[int, ...], int] = {}  # n-gram -> where it last ended
        self.num_indexed = 0
        # The newest `match_length` tokens also stand just before position `match_end`.
        self.match_end = self.match_length = 0

    def update(self, token_ids: list[int]) -> None:
        for end in range(self.num_indexed + 1, len(token_ids) + 1):
            # A match is followed for as long as it holds, so it can outgrow the longest n-gram.
            holds = self.match_length > 0 and token_ids[self.match_end] == token_ids[end - 1]
            self.match_end += 1
            self.match_length = self.match_length + 1 if holds else 0
            for size in self.sizes[: max(0, end + 1 - self.sizes.start)]:
                ngram = tuple(token_ids[end - size : end])
                if size > self.match_length and ngram in self.ends:
                    self.match_end, self.match_length = self.ends[ngram], size
                self.ends[ngram] = end
        self.num_indexed = len(token_ids)


class NgramProposer:
    def __init__(self, shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest
        self.indexes: dict[Sequence, NgramIndex] = {}

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        return list(map(self._guess, drafts))

    def _guess(self, draft: Draft) -> Guess | None:
        known = draft.sequence.token_ids
        if draft.sequence not in self.indexes:
            self.indexes[draft.sequence] = NgramIndex(self.shortest, self.longest)
        index = self.indexes[draft.sequence]
        index.update(known)
        if not index.match_length:
            return None
        source = index.match_end + len(draft)
        # In "a b a b", the copy catches up with the known tokens and goes on into the draft.
        token_id = known[source] if source < len(known) else draft.token_ids[source - len(known)]
        kind = min((index.match_length + len(draft)).bit_length(), len(PRIORS)) - 1
        return Guess(token_id, ("match", kind), PRIORS[kind])

    def seconds(self, num_drafts: int) -> float:
        return 0.0

    def forget(self, sequence: Sequence) -> None:
        self.indexes.pop(sequence, None)
