"""Guessing with a small model, which has a paged KV cache of its own.

It keeps a follower for each sequence: a copy with its own block table and `num_computed`. Nothing
is computed for a follower until a guess is wanted. It then catches up, from its own prefix cache
where it can. So the draft model needs to know nothing of the engine's prefix hits, forks and swaps,
and costs no time while it is not in use.
"""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from minipaged.memory.hybrid import make_block_manager
from minipaged.memory.prefix_cache import BlockKey
from minipaged.runner import Runner
from minipaged.sampling.sampler import GREEDY_BELOW, sample
from minipaged.sequence import Chunk, Sequence
from minipaged.speculation.costs import PassTime
from minipaged.speculation.draft import Draft, Guess, common_length, room_for_draft

# How often a guess is right, if the draft model gave it a probability under 0.2, under 0.4, ...
PRIORS = (0.15, 0.4, 0.6, 0.8, 0.97)


@dataclass(eq=False)
class Follower(Sequence):
    num_confirmed: int = 0  # the tokens after these were guesses


class DraftModelProposer:
    def __init__(
        self,
        runner: Runner,
        pass_time: PassTime,
        target_seconds: float,
        enable_prefix_caching: bool,
        target_vocab_size: int,
        max_length: int,
        token_budget: int,
    ) -> None:
        self.runner, self.pass_time = runner, pass_time
        self.target_seconds = target_seconds  # of the target's decode step
        self.target_vocab_size = target_vocab_size
        self.max_length, self.token_budget = max_length, token_budget
        self.blocks = make_block_manager(runner.num_blocks, runner.layout, enable_prefix_caching)
        self.followers: dict[Sequence, Follower] = {}

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        chunks = self._schedule(drafts)
        if not chunks:
            return [None] * len(drafts)
        hidden = self.runner.run(list(chunks.values()))

        last_rows, end = {}, 0  # of the followers that have caught up
        for draft, chunk in chunks.items():
            chunk.sequence.num_computed, end = chunk.end, end + len(chunk)
            if not draft.token_ids:  # so a token that may be rejected never enters the cache
                self.blocks.cache_computed_blocks(chunk.sequence)
            if chunk.end == len(chunk.sequence):
                last_rows[draft] = end - 1
        if not last_rows:
            return [None] * len(drafts)
        logits = self.runner.logits(hidden, list(last_rows.values()))
        guesses = dict(zip(last_rows, self._draw(list(last_rows), logits), strict=True))
        return [guesses.get(draft) for draft in drafts]

    def _draw(self, drafts: list[Draft], logits: Tensor) -> list[Guess | None]:
        """With the target's penalties, mask and random number, so that the two agree more often."""
        if padding := self.target_vocab_size - logits.shape[1]:  # a negative one cuts
            logits = F.pad(logits, (0, padding), value=-math.inf).contiguous()
        rows = [draft.row_at(draft.num_known + len(draft) - 1) for draft in drafts]
        samples = sample(rows, logits, self.runner.backend)

        temperatures = [row.params.temperature for row in rows]
        logits /= logits.new_tensor([[1 if t < GREEDY_BELOW else t] for t in temperatures])
        drawn = range(len(rows)), [each.token_id for each in samples]
        probabilities = logits.softmax(-1)[drawn].nan_to_num().tolist()
        guesses: list[Guess | None] = []
        for each, probability in zip(samples, probabilities, strict=True):
            kind = min(int(probability * len(PRIORS)), len(PRIORS) - 1)
            guesses.append(None if each.error else Guess(each.token_id, kind, PRIORS[kind]))
        return guesses

    def _schedule(self, drafts: list[Draft]) -> dict[Draft, Chunk]:
        """A follower that is far behind takes several steps to catch up, like a long prompt."""
        chunks, budget = {}, self.token_budget
        being_filled: set[BlockKey | None] = set()
        for draft in drafts:
            if not budget or draft.num_known + len(draft) > self.max_length:
                continue
            follower = self._follow(draft)
            if self._find_blocks(follower, being_filled) and self._can_pay(follower, draft):
                end = min(len(follower), follower.num_computed + budget)
                chunks[draft] = Chunk(follower, follower.num_computed, end)
                budget -= len(chunks[draft])
                being_filled.add(self.blocks.next_key(follower))
        self.blocks.prepare(list(chunks.values()))
        self.runner.mover.move(self.blocks.take_moves())
        return chunks

    def _can_pay(self, follower: Follower, draft: Draft) -> bool:
        """Catching up on a long prompt may cost more than drafts could save a short answer."""
        could_save = room_for_draft(draft.choices[0]) * self.target_seconds / 2
        return self.pass_time(len(follower) - follower.num_computed) < could_save

    def _follow(self, draft: Draft) -> Follower:
        """Give the follower the draft's tokens. Its K/V is kept for as far as they match."""
        follower = self.followers.setdefault(draft.sequence, Follower([]))
        follower.cache_salt = draft.sequence.cache_salt
        start, vocab_size = follower.num_confirmed, self.runner.model.shape.vocab_size
        new_ids = draft.sequence.token_ids[start:] + draft.token_ids
        new_ids = [i if i < vocab_size else 0 for i in new_ids]  # ids that only pad the target's
        same = start + common_length(follower.token_ids[start:], new_ids)
        follower.token_ids[start:], follower.num_confirmed = new_ids, draft.num_known
        follower.num_computed = min(follower.num_computed, same, len(follower) - 1)
        self.blocks.trim(follower)
        return follower

    def _find_blocks(self, follower: Follower, being_filled: set[BlockKey | None]) -> bool:
        if self.blocks.layout.blocks_needed(len(follower)) > self.blocks.pool.num_free:
            for sequence, other in self.followers.items():
                if not sequence.block_table:  # it has been preempted
                    self.blocks.free(other)
        if follower.block_table:
            return self.blocks.grow(follower)
        hits, missed = self.blocks.find_prefix(follower)
        if missed is not None and missed in being_filled:
            return False  # a sibling is computing their prompt: wait, and get a hit later
        return self.blocks.admit(follower, hits)

    def seconds(self, num_drafts: int) -> float:
        return self.pass_time(num_drafts)

    def forget(self, sequence: Sequence) -> None:
        if sequence in self.followers:
            self.blocks.free(self.followers.pop(sequence))
