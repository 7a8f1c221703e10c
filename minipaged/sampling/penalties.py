"""Changing the logits of listed tokens: biases, and the three penalties."""

from array import array
from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from minipaged.sampling.params import SamplingParams
from minipaged_kernels import Backend

Amounts = tuple[ndarray, ndarray]  # for one row of logits: token ids, and an amount for each


class TokenCounts:
    """The distinct tokens of one sequence. Adding one is O(1), so no step reads the context."""

    def __init__(self, prompt: list[int]) -> None:
        self.in_prompt = np.unique(np.array(prompt, np.int64))
        self.in_output = array("q")  # 64-bit integers that can grow, and that NumPy copies fast
        self.times_in_output = array("q")
        self._index: dict[int, int] = {}  # into those two

    def add(self, token_id: int) -> None:
        if token_id not in self._index:
            self._index[token_id] = len(self.in_output)
            self.in_output.append(token_id)
            self.times_in_output.append(0)
        self.times_in_output[self._index[token_id]] += 1


def start_token_counts(params: SamplingParams, prompt: list[int]) -> TokenCounts | None:
    if params.repetition_penalty != 1:
        return TokenCounts(prompt)
    return TokenCounts([]) if params.presence_penalty or params.frequency_penalty else None


def apply_logit_bias(
    logits: Tensor, biases: dict[int, Mapping[int, float]], backend: Backend
) -> None:
    amounts = {
        row: (np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32))
        for row, bias in biases.items()
    }
    _update(logits, amounts, torch.add, backend)


def apply_penalties(
    logits: Tensor, rows: dict[int, tuple[SamplingParams, TokenCounts]], backend: Backend
) -> None:
    """Repetition counts the prompt too, as in Transformers. Presence and frequency do not."""
    factors, subtracted = {}, {}
    for row, (params, counts) in rows.items():
        in_output = np.array(counts.in_output)
        if params.repetition_penalty != 1:
            seen = np.concatenate([counts.in_prompt, in_output])
            factors[row] = seen, np.full(len(seen), params.repetition_penalty, np.float32)
        if params.presence_penalty or params.frequency_penalty:
            times = np.array(counts.times_in_output)
            subtracted[row] = in_output, params.presence_penalty + params.frequency_penalty * times
    _update(logits, factors, apply_repetition_penalty, backend)
    _update(logits, subtracted, torch.sub, backend)


def apply_repetition_penalty(logits: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(logits < 0, logits * penalty, logits / penalty)


def _update(
    logits: Tensor,
    amounts: dict[int, Amounts],
    combine: Callable[[Tensor, Tensor], Tensor],
    backend: Backend,
) -> None:
    """`logit = combine(logit, amount)`, for all rows at once. A token listed twice changes once."""
    if amounts:
        where = np.concatenate([row * logits.shape[1] + ids for row, (ids, _) in amounts.items()])
        by = np.concatenate([each for _, each in amounts.values()], dtype=np.float32)
        index, flat = torch.as_tensor(backend.array(where)), logits.view(-1)
        flat[index] = combine(flat[index], torch.as_tensor(backend.array(by)))
