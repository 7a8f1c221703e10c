"""Log-probabilities under the model itself, before any penalty, temperature or filter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from minipaged.outputs import Logprob, Logprobs
from minipaged_kernels import Backend


class PromptRow(NamedTuple):
    """The next token is known, and only its score is wanted."""

    token_id: int
    num_logprobs: int  # how many of the best tokens to report beside it


class BeamRow(NamedTuple):
    num_candidates: int


class Candidates(NamedTuple):
    token_ids: ndarray  # [candidates], best first
    logprobs: ndarray


def score_prompt_tokens(rows: Sequence[PromptRow], logits: Tensor, _: Backend) -> list[Logprobs]:
    token_ids, counts = [row.token_id for row in rows], [row.num_logprobs for row in rows]
    return rank_tokens(logits.log_softmax(-1), token_ids, counts)


def best_candidates(rows: Sequence[BeamRow], logits: Tensor, _: Backend) -> list[Candidates]:
    best = logits.log_softmax(-1).topk(max(row.num_candidates for row in rows))
    token_ids, logprobs = best.indices.cpu().numpy(), best.values.cpu().numpy()
    return [
        Candidates(token_ids[i, :count], logprobs[i, :count]) for i, (count,) in enumerate(rows)
    ]


def rank_tokens(logprobs: Tensor, token_ids: list[int], counts: list[int]) -> list[Logprobs]:
    """For each row of [rows, vocabulary]: the entry of its token, and of its `count` best."""
    own = logprobs.gather(1, torch.tensor(token_ids, device=logprobs.device).clamp(min=0)[:, None])
    own_logprobs, own_ranks = own[:, 0].tolist(), ((logprobs > own).sum(-1) + 1).tolist()
    best = logprobs.topk(max(counts))
    best_logprobs, best_tokens = best.values.tolist(), best.indices.tolist()
    return [
        {token_id: Logprob(own_logprobs[row], own_ranks[row])}
        | {best_tokens[row][i]: Logprob(best_logprobs[row][i], i + 1) for i in range(count)}
        for row, (token_id, count) in enumerate(zip(token_ids, counts, strict=True))
    ]
