"""Log-probabilities under the model itself, before any penalty, temperature or filter."""

from collections.abc import Callable

from torch import Tensor

from minipaged.outputs import Logprob, Logprobs
from minipaged.request import Request
from minipaged.sequence import Chunk
from minipaged.text.detokenizer import token_text
from minipaged.text.tokenizer import Tokenizer
from minipaged_kernels import Array

ROWS_AT_ONCE = 64  # a row of logits is as wide as the vocabulary: keep few of them alive


def top_logprobs(
    logits: Tensor, token_id: int, count: int, tokenizer: Tokenizer | None
) -> Logprobs:
    """The entry of `token_id`, then those of the `count` most likely tokens."""
    logprobs = logits.log_softmax(-1)
    best = logprobs.topk(count)
    own = logprobs[token_id]
    ranked = {token_id: (float(own), int((logprobs > own).sum()) + 1)}
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ranked |= {token: (value, rank) for rank, (token, value) in enumerate(pairs, start=1)}
    return {
        token: Logprob(value, rank, None if tokenizer is None else token_text(tokenizer, token))
        for token, (value, rank) in ranked.items()
    }


def score_prompt(
    request: Request, chunk: Chunk, hidden: Array, to_logits: Callable[[Array], Tensor]
) -> list[Logprobs]:
    """Entries for the prompt tokens that this chunk predicts, and that have none yet.

    `hidden` is the chunk's rows. The logits at position p score the token at p + 1.
    """
    prompt, count = request.prompt_token_ids, request.params.prompt_logprobs or 0
    end = min(chunk.end, len(prompt) - 1)
    entries = []
    for first in range(chunk.sequence.first_wanted_logits, end, ROWS_AT_ONCE):
        last = min(first + ROWS_AT_ONCE, end)
        logits = to_logits(hidden[first - chunk.start : last - chunk.start])
        for row, token_id in zip(logits, prompt[first + 1 : last + 1], strict=True):
            entries.append(top_logprobs(row, token_id, count, request.tokenizer))
    return entries
