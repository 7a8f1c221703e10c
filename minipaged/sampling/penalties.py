"""Changing the logits of listed tokens: biases, and the three penalties."""

import copy
from array import array
from bisect import bisect_left
from collections.abc import Mapping

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from minipaged.sampling.params import SamplingParams
from minipaged_kernels import Backend

Amounts = tuple[ndarray, ndarray]  # for one row of logits: token ids, and an amount for each


class TokenCounts:
    """The distinct tokens of one sequence. Adding one is cheap, so no step reads the context."""

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        counted = set(prompt) if params.repetition_penalty != 1 else ()
        self.seen = array("i", sorted(counted))  # an `array` can grow, and is copied as bytes
        self._from_prompt = len(self.seen)
        self.in_output = array("q")
        self.times_in_output = array("q")
        self._index: dict[int, int] = {}  # into those two

    def add(self, token_id: int) -> None:
        if token_id not in self._index:
            self._index[token_id] = len(self.in_output)
            self.in_output.append(token_id)
            self.times_in_output.append(0)
            at = bisect_left(self.seen, token_id, hi=self._from_prompt)
            if at == self._from_prompt or self.seen[at] != token_id:
                self.seen.append(token_id)
        self.times_in_output[self._index[token_id]] += 1

    def assuming(self, token_id: int) -> "TokenCounts":
        """A copy that has also counted a draft token."""
        ahead = copy.copy(self)
        ahead.seen = copy.copy(self.seen)
        ahead.in_output = copy.copy(self.in_output)
        ahead.times_in_output = copy.copy(self.times_in_output)
        ahead._index = copy.copy(self._index)
        ahead.add(token_id)
        return ahead


PenalisedRows = dict[int, tuple[SamplingParams, TokenCounts]]  # by row, in rising order


def apply_logit_bias(
    logits: Tensor, biases: Mapping[int, Mapping[int, float]], backend: Backend
) -> None:
    amounts = {
        row: (np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32))
        for row, bias in biases.items()
    }
    _add(logits, amounts, backend)


def apply_penalties(logits: Tensor, rows: PenalisedRows, backend: Backend) -> None:
    """Repetition counts the prompt too, as in Transformers. Presence and frequency do not."""
    repeating = {row: entry for row, entry in rows.items() if entry[0].repetition_penalty != 1}
    if repeating:
        _apply_repetition_penalty(logits, repeating, backend)
    amounts = {}
    for row, (params, counts) in rows.items():
        if params.presence_penalty or params.frequency_penalty:
            times = np.array(counts.times_in_output)
            penalty = params.presence_penalty + params.frequency_penalty * times
            amounts[row] = np.array(counts.in_output), -penalty
    _add(logits, amounts, backend)


def _apply_repetition_penalty(logits: Tensor, rows: PenalisedRows, backend: Backend) -> None:
    """It touches a logit for every distinct token of every context, so the back end does it."""
    seen, counts, penalties = bytearray(), [0] * len(logits), [1.0] * len(logits)
    for row, (params, tokens) in rows.items():
        seen += tokens.seen
        counts[row], penalties[row] = len(tokens.seen), params.repetition_penalty
    arrays = (
        np.frombuffer(seen, np.int32),
        np.array(counts, np.int32),
        np.array(penalties, np.float32),
    )
    backend.apply_repetition_penalty(logits, *map(backend.array, arrays))


def _add(logits: Tensor, amounts: dict[int, Amounts], backend: Backend) -> None:
    """For all rows at once."""
    if amounts:
        where = np.concatenate([row * logits.shape[1] + ids for row, (ids, _) in amounts.items()])
        by = np.concatenate([each for _, each in amounts.values()], dtype=np.float32)
        logits.view(-1)[torch.as_tensor(backend.array(where))] += torch.as_tensor(backend.array(by))
