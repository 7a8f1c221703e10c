"""Choosing the next token for every sequence of a step, in Transformers' order:

logit bias -> penalties -> min_tokens -> logits_processors -> temperature -> top-k, top-p, min-p

Each stage treats the whole batch at once, so a GPU is waited for only when the tokens come back.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from minipaged.engine.request import Choice, Sample
from minipaged.sampling.logprobs import rank_tokens
from minipaged_kernels import Backend, Draw

GREEDY_BELOW = 1e-5  # dividing by less would overflow


def sample(choices: list[Choice], logits: Tensor, backend: Backend) -> dict[Choice, Sample]:
    """`logits` is [choices, vocabulary], and is overwritten."""
    counts = [choice.request.params.logprobs for choice in choices]
    logprobs = logits.log_softmax(-1) if any(count is not None for count in counts) else None

    adjust(choices, logits, backend, logit_bias, torch.add)
    adjust(choices, logits, backend, repetition_penalty, discourage)
    adjust(choices, logits, backend, count_penalties, torch.add)
    for row, choice in enumerate(choices):
        if choice.request.params.logits_processors:
            with choice.containing_errors():  # this is the user's code
                run_processors(choice, logits[row])
    token_ids = backend.sample(logits, [plan_draw(choice, logits.shape[1]) for choice in choices])

    ranked = [None] * len(choices) if logprobs is None else rank_tokens(logprobs, token_ids, counts)
    return dict(zip(choices, map(Sample, token_ids, ranked), strict=True))


def adjust(
    choices: list[Choice],
    logits: Tensor,
    backend: Backend,
    amounts_for: Callable[[Choice], Mapping[int, float]],
    combine: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """Set `logit = combine(logit, amount)` for each token that `amounts_for` names."""
    vocab_size = logits.shape[1]
    amounts = {
        row * vocab_size + token_id: amount
        for row, choice in enumerate(choices)
        for token_id, amount in amounts_for(choice).items()
    }
    if amounts:
        where = torch.as_tensor(backend.array(np.fromiter(amounts, np.int64)))
        by = torch.as_tensor(backend.array(np.fromiter(amounts.values(), np.float32)))
        flat = logits.view(-1)
        flat[where] = combine(flat[where], by)


def logit_bias(choice: Choice) -> Mapping[int, float]:
    return choice.request.params.logit_bias or {}


def repetition_penalty(choice: Choice) -> Mapping[int, float]:
    """For every token seen, the prompt's included."""
    penalty = choice.request.params.repetition_penalty
    return {} if penalty == 1 else dict.fromkeys(choice.sequence.token_ids, penalty)


def discourage(logits: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(logits < 0, logits * penalty, logits / penalty)


def count_penalties(choice: Choice) -> Mapping[int, float]:
    """What depends on counting the output: presence, frequency and `min_tokens`."""
    params, amounts = choice.request.params, {}
    if params.presence_penalty or params.frequency_penalty:
        for token_id, times in Counter(choice.token_ids).items():
            amounts[token_id] = -params.presence_penalty - params.frequency_penalty * times
    if choice.num_generated < params.min_tokens:
        amounts |= dict.fromkeys(choice.request.end_token_ids, -math.inf)
    return amounts


def run_processors(choice: Choice, logits: Tensor) -> None:
    input_ids = torch.tensor([choice.sequence.token_ids], device=logits.device)
    for processor in choice.request.params.logits_processors or ():
        scores = processor(input_ids, logits[None].clone())
        if not isinstance(scores, Tensor) or scores.shape != (1, len(logits)):
            raise ValueError(f"A logits processor must return a [1, {len(logits)}] tensor.")
        logits.copy_(scores[0])


def plan_draw(choice: Choice, vocab_size: int) -> Draw:
    params = choice.request.params
    return Draw(
        temperature=0.0 if params.temperature < GREEDY_BELOW else params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocab_size else vocab_size,
        top_p=max(params.top_p, 1e-30),  # float32 would round less to 0
        min_p=params.min_p,
        uniform=uniform(choice.request.seed, choice.index, len(choice.sequence)),
    )


def uniform(seed: int, choice_index: int, position: int) -> float:
    """A random number in [0, 1) from no state, so batching and preemption cannot change it."""
    digest = hashlib.blake2b(b"%x %x %x" % (seed, choice_index, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24  # 24 bits: all that a float32 holds
