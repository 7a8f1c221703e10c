"""Adding drafts to a step that has been scheduled, and rolling back what was rejected.

Drafts use only what the schedule left over: free blocks, and the rest of the token budget. So
nobody is preempted to make room for a guess. By the end of the step, each draft token is either an
ordinary token or gone, so no sequence is ever preempted, swapped or forked with a draft pending.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from minipaged.engine.choices import Choice
from minipaged.engine.request import Branch
from minipaged.memory.manager import BlockManager
from minipaged.sequence import Chunk, Sequence
from minipaged.speculation.acceptance import Acceptance
from minipaged.speculation.costs import PassTime, StepEstimate
from minipaged.speculation.draft import (
    Draft,
    Guess,
    Proposer,
    assuming,
    common_length,
    room_for_draft,
)

BEST_CHANCE = 0.95  # if even such a guess would not pay, the batch is too large to look for one
PROPOSER_PRIOR = 0.7  # that a guess will be right, before it has been made


class Speculator:
    """A sequence's draft comes from the first proposer that has a guess worth verifying."""

    def __init__(
        self,
        blocks: BlockManager,
        token_budget: int,
        proposers: list[Proposer],
        longest_draft: int,
        pass_time: PassTime,
    ) -> None:
        self.proposers = proposers
        self.blocks = blocks
        self.token_budget = token_budget
        self.longest_draft = longest_draft
        self.pass_time = pass_time
        self.acceptance: dict[Sequence, Acceptance] = defaultdict(Acceptance)
        self.draft_tokens = self.accepted_tokens = 0
        # Of this step. The last guess for each draft may not have been added to it.
        self._guesses: dict[Draft, list[tuple[Proposer, Guess]]] = {}

    def add_drafts(
        self, chunks: list[Chunk], branches: Mapping[Sequence, Branch]
    ) -> dict[Sequence, Draft]:
        """Lengthen chunks by their drafts. However the step ends, call `roll_back` after it."""
        self._propose(chunks, branches)
        drafts = {draft.sequence: draft for draft in self._guesses if draft.token_ids}
        for chunk in chunks:
            if draft := drafts.get(chunk.sequence):
                chunk.draft_ids, chunk.end = tuple(draft.token_ids), chunk.end + len(draft)
        return drafts

    def roll_back(self) -> None:
        """Give back the blocks of rejected tokens, and learn which guesses were right."""
        guesses, self._guesses = self._guesses, {}
        for draft, made in guesses.items():
            self.blocks.trim(draft.sequence)
            self._score(draft, made)

    def _propose(self, chunks: list[Chunk], branches: Mapping[Sequence, Branch]) -> None:
        rows, guesses = sum(map(len, chunks)), self._guesses
        step = StepEstimate(self.pass_time, rows, tokens=rows)
        if not step.gains_from_a_row(BEST_CHANCE):
            return
        for chunk in chunks:
            choice, is_decode = branches[chunk.sequence], chunk.start == len(chunk.sequence) - 1
            if is_decode and isinstance(choice, Choice) and (room := room_for_draft(choice)):
                guesses[Draft(choice, min(room, self.longest_draft))] = []
                self.acceptance[chunk.sequence].fade()

        for proposer in self.proposers:
            growing = [draft for draft in guesses if not draft.token_ids]
            # A round adds one token to each draft, so that sequences share what is left evenly.
            while growing := self._worth_a_guess(growing, proposer, step):
                step.drafting_seconds += proposer.seconds(len(growing))
                asked, growing = growing, []
                for draft, guess in zip(asked, proposer.guess(asked), strict=True):
                    if guess:
                        guesses[draft].append((proposer, guess))
                        if self._append(draft, guess, step) and len(draft) < draft.most_tokens:
                            growing.append(draft)

    def _worth_a_guess(
        self, drafts: list[Draft], proposer: Proposer, step: StepEstimate
    ) -> list[Draft]:
        drafts = drafts[: self.token_budget - step.rows]
        if not drafts or not (seconds := proposer.seconds(len(drafts)) / len(drafts)):
            return drafts  # a free guess is always made, since it can be scored without a row
        chances = (
            draft.chance * self.acceptance[draft.sequence].chance(proposer, PROPOSER_PRIOR)
            for draft in drafts
        )
        return [
            draft
            for draft, chance in zip(drafts, chances, strict=True)
            if step.gains_from_a_row(chance, seconds)
        ]

    def _append(self, draft: Draft, guess: Guess, step: StepEstimate) -> bool:
        chance = self.acceptance[draft.sequence].chance(guess.kind, guess.prior)
        if not step.gains_from_a_row(draft.chance * chance):
            return False
        ahead = assuming(draft.choices[-1], guess.token_id)
        if not ahead or not self.blocks.reserve(draft.sequence, draft.num_known + len(draft) + 1):
            return False
        draft.append(guess.token_id, chance, ahead)
        step.add_row(draft.chance)
        return True

    def _score(self, draft: Draft, made: list[tuple[Proposer, Guess]]) -> None:
        new_ids = draft.sequence.token_ids[draft.num_known :]
        if not new_ids:  # the step failed
            return
        self.draft_tokens += len(draft)
        self.accepted_tokens += common_length(draft.token_ids, new_ids)
        if acceptance := self.acceptance.get(draft.sequence):  # unless it has ended
            place: dict[Any, int] = defaultdict(int)  # each proposer began at the first new token
            for proposer, guess in made:
                if place[proposer] < len(new_ids):
                    was_right = guess.token_id == new_ids[place[proposer]]
                    acceptance.record(guess.kind, was_right)
                    acceptance.record(proposer, was_right)  # all its guesses, as one more kind
                place[proposer] += 1

    def forget(self, sequence: Sequence) -> None:
        self.acceptance.pop(sequence, None)
        for proposer in self.proposers:
            proposer.forget(sequence)
