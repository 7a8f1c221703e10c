"""Beam search, built above the scheduler from two operations: hold a sequence, and fork it.

The rules are those of Transformers with `early_stopping=False`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minipaged.engine.request import BaseRequest, Branch
from minipaged.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from minipaged.sampling.logprobs import BeamRow, Candidates
from minipaged.sampling.params import BeamSearchParams
from minipaged.text.detokenizer import decode


class Beam(Branch):
    """It has no text: it may be dropped at any step, so only the results are decoded."""

    request: "BeamRequest"
    candidates: Candidates  # for its next token, while it is held
    logprob = 0.0  # of all its new tokens

    def row_at(self, position: int) -> BeamRow:
        return BeamRow(self.request.num_candidates)

    def commit(self, samples: list[Candidates]) -> None:
        """It takes no token yet: that depends on the other beams, which may run in a later step."""
        (self.candidates,) = samples
        self.sequence.is_held = True
        if np.isnan(self.candidates.logprobs).any():
            self.request.error = ValueError("Nothing to search: the logits hold NaN.")


class Continuation(NamedTuple):
    logprob: float  # of all its new tokens
    parent: Beam
    token_id: int


class Hypothesis(NamedTuple):
    score: float  # the logprob, with the length penalty
    logprob: float
    token_ids: list[int]
    finish_reason: str


@dataclass(eq=False, kw_only=True)
class BeamRequest(BaseRequest):
    params: BeamSearchParams
    num_candidates: int  # that each selection considers

    def __post_init__(self) -> None:
        self.branches = [Beam(self, self.prompt_token_ids)]
        self.branches[0].sequence.seats = self.params.beam_width
        self.best_finished: list[Hypothesis] = []

    def after_step(self) -> dict[Branch, list[Branch]]:
        if self.error:
            self.finish_all("error")
        if self.error or not all(beam.sequence.is_held for beam in self.branches):
            return {}
        survivors = self._select()
        parents, self.branches = self.branches, []
        forks: dict[Branch, list[Branch]] = {}
        for logprob, parent, token_id in survivors:
            if parent.sequence.is_held:  # its best continuation carries on as the parent itself
                beam = parent
                beam.sequence.is_held = False
                beam.sequence.token_ids.append(token_id)
            else:
                beam = Beam(self, parent.sequence.token_ids)
                beam.sequence.token_ids[-1] = token_id
                forks.setdefault(parent, []).append(beam)
            beam.logprob = logprob
            self.branches.append(beam)
        for beam in parents:
            if beam.sequence.is_held:
                beam.finish("dropped" if survivors else "search over")
        return forks

    def _select(self) -> list[Continuation]:
        """Record the continuations that finish. Return those that go on: none, if it is over."""
        width, length = self.params.beam_width, len(self.branches[0].sequence) + 1
        penalty = (length - len(self.prompt_token_ids)) ** self.params.length_penalty
        survivors = []
        for rank, continuation in enumerate(self._best_continuations()):
            logprob, parent, token_id = continuation
            is_end = token_id in self.end_token_ids
            if not is_end and length < self.max_length:
                survivors.append(continuation)
            elif rank < width:  # the lower ranks are only spares, to replace those that end
                tokens, reason = (
                    [*parent.sequence.token_ids, token_id],
                    "stop" if is_end else "length",
                )
                self.best_finished.append(Hypothesis(logprob / penalty, logprob, tokens, reason))
        self.best_finished = sorted(self.best_finished, key=lambda each: -each.score)[:width]

        # A heuristic: stop when the best live beam, were it to end now, would not make the list.
        is_full = len(self.best_finished) == width
        if is_full and survivors and survivors[0].logprob / penalty <= self.best_finished[-1].score:
            return []
        return survivors[:width]

    def _best_continuations(self) -> list[Continuation]:
        beams, count = self.branches, self.num_candidates
        # Added in float32 as in Transformers, so that near ties fall the same way.
        totals = np.concatenate([np.float32(b.logprob) + b.candidates.logprobs for b in beams])
        token_ids = np.concatenate([beam.candidates.token_ids for beam in beams])
        best = np.flatnonzero(totals >= np.partition(totals, -count)[-count])
        best = best[np.argsort(-totals[best], kind="stable")[:count]]
        parents = [beams[index] for index in (best // count).tolist()]
        return list(map(Continuation, totals[best].tolist(), parents, token_ids[best].tolist()))

    def output(self) -> RequestOutput:
        """Progress alone. The beams are in `result`."""
        return RequestOutput(
            self.request_id, self.prompt, self.prompt_token_ids, None, [], self.finished, 0
        )

    def result(self) -> BeamSearchOutput:
        """After an abort, the beams as they stood."""
        aborted = [Hypothesis(0, b.logprob, b.sequence.token_ids, "abort") for b in self.branches]
        return BeamSearchOutput(
            [
                BeamSearchSequence(
                    tokens=token_ids,
                    text=decode(self.tokenizer, token_ids, True) if self.tokenizer else "",
                    cum_logprob=logprob,
                    finish_reason=finish_reason,
                )
                for _, logprob, token_ids, finish_reason in aborted or self.best_finished
            ]
        )
