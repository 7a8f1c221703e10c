"""Beam search, built above the scheduler from two moves: hold a sequence, and fork it.

The rules are those of Transformers with `early_stopping=False`.
"""

from typing import Any, NamedTuple

import numpy as np

from minipaged.engine.request import Choice, Request, Sample
from minipaged.outputs import BeamSearchOutput, BeamSearchSequence, Logprobs
from minipaged.sampling.params import BeamSearchParams
from minipaged.text.detokenizer import decode


class Beam(Choice):
    def __init__(self, request: Request, token_ids: list[int]) -> None:
        super().__init__(request, index=0)
        self.sequence.token_ids = list(token_ids)
        self.best_next: Logprobs = {}

    def advance(self, sample: Sample) -> None:
        """It takes no token yet: that depends on the other beams, which may run in a later step."""
        if sample.token_id < 0:
            self.request.error = ValueError("Nothing to search: the logits hold NaN.")
        self.best_next = sample.logprobs or {}
        self.sequence.is_held = True


class Candidate(NamedTuple):
    logprob: float  # of all its new tokens
    parent: Beam
    token_id: int


class Finished(NamedTuple):
    score: float
    logprob: float
    token_ids: list[int]


class BeamRequest(Request):
    """`params.logprobs` is the number of candidates that each selection considers."""

    def __init__(self, *arguments: Any, search: BeamSearchParams, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.search = search
        self.beams = [Beam(self, self.prompt_token_ids)]
        self.choices = [*self.beams]
        self.best_finished: list[Finished] = []

    def branch(self) -> dict[Choice, list[Choice]]:
        if not all(beam.sequence.is_held for beam in self.beams):
            return {}
        survivors = [] if self.error else self._select()
        parents, self.beams = self.beams, []
        forks: dict[Choice, list[Choice]] = {}
        for logprob, parent, token_id in survivors:
            if parent.sequence.is_held:  # its best continuation carries on as the parent itself
                beam = parent
                beam.sequence.is_held = False
                beam.sequence.token_ids.append(token_id)
            else:
                beam = Beam(self, [*parent.sequence.token_ids[:-1], token_id])
                forks.setdefault(parent, []).append(beam)
            beam.cumulative_logprob = logprob
            self.beams.append(beam)
        dropped = [beam for beam in parents if beam.sequence.is_held]
        for beam in dropped:
            beam.finish_reason = "dropped" if survivors else "search over"
        self.choices = [*self.beams, *dropped]
        return forks

    def _select(self) -> list[Candidate]:
        """Record the candidates that finish. Return those that go on: none, if it is over."""
        width, length = self.search.beam_width, len(self.beams[0].sequence) + 1
        penalty = (length - len(self.prompt_token_ids)) ** self.search.length_penalty
        candidates = [
            # Rounded to float32 as in Transformers, so that near ties fall the same way.
            Candidate(float(np.float32(beam.cumulative_logprob + entry.logprob)), beam, token_id)
            for beam in self.beams
            for token_id, entry in beam.best_next.items()
        ]
        candidates.sort(key=lambda candidate: -candidate.logprob)

        survivors = []
        for rank, candidate in enumerate(candidates[: self.params.logprobs]):
            logprob, parent, token_id = candidate
            if token_id not in self.end_token_ids and length < self.max_length:
                survivors.append(candidate)
            elif rank < width:  # the lower ranks are only spares, to replace those that end
                token_ids = [*parent.sequence.token_ids, token_id]
                self.best_finished.append(Finished(logprob / penalty, logprob, token_ids))
        self.best_finished = sorted(self.best_finished, key=lambda each: -each.score)[:width]

        # A heuristic: stop when the best live beam, were it to end now, would not make the list.
        is_full = len(self.best_finished) == width
        if is_full and survivors and survivors[0].logprob / penalty <= self.best_finished[-1].score:
            return []
        return survivors[:width]

    def detokenizer(self) -> None:
        """A beam may be dropped at any step, so only the results get a text."""

    def result(self) -> BeamSearchOutput:
        return BeamSearchOutput(
            [
                BeamSearchSequence(
                    tokens=token_ids,
                    text=decode(self.tokenizer, token_ids, True) if self.tokenizer else "",
                    cum_logprob=logprob,
                    finish_reason="stop" if token_ids[-1] in self.end_token_ids else "length",
                )
                for _, logprob, token_ids in self.best_finished
            ]
        )
