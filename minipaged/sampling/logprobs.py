"""Log-probabilities under the model itself, before any penalty, temperature or filter."""

import torch
from torch import Tensor

from minipaged.engine.interrupts import uninterrupted
from minipaged.engine.request import Choice
from minipaged.outputs import Logprob, Logprobs
from minipaged.runner import Runner
from minipaged.sequence import Chunk
from minipaged_kernels import Array

ROWS_AT_ONCE = 64  # a row of logits is as wide as the vocabulary: keep few of them alive


def rank_tokens(logprobs: Tensor, token_ids: list[int], counts: list[int | None]) -> list[Logprobs]:
    """For each row of [rows, vocabulary]: the entry of its token, and of its `count` best."""
    own = logprobs.gather(1, torch.tensor(token_ids, device=logprobs.device).clamp(min=0)[:, None])
    own_logprobs, own_ranks = own[:, 0].tolist(), ((logprobs > own).sum(-1) + 1).tolist()
    best = logprobs.topk(max(count or 0 for count in counts))
    best_logprobs, best_tokens = best.values.tolist(), best.indices.tolist()
    return [
        {token_id: Logprob(own_logprobs[row], own_ranks[row])}
        | {best_tokens[row][i]: Logprob(best_logprobs[row][i], i + 1) for i in range(count or 0)}
        for row, (token_id, count) in enumerate(zip(token_ids, counts, strict=True))
    ]


def score_prompt(choice: Choice, chunk: Chunk, hidden: Array, runner: Runner) -> None:
    """Record the prompt tokens that this chunk predicts, unless an earlier pass did.

    `hidden` is the chunk's rows. The logits at position p score the token at p + 1.
    """
    prompt, count = choice.request.prompt_token_ids, choice.request.params.prompt_logprobs
    end = min(chunk.end, len(prompt) - 1)
    entries = []
    for first in range(chunk.sequence.first_wanted_logits, end, ROWS_AT_ONCE):
        positions = range(first, min(first + ROWS_AT_ONCE, end))
        logits = runner.logits(hidden, [position - chunk.start for position in positions])
        scored = [prompt[position + 1] for position in positions]
        entries += rank_tokens(logits.log_softmax(-1), scored, [count] * len(scored))
    with uninterrupted():
        choice.add_prompt_logprobs(entries)
