"""Choosing the next token for every sequence of a step, in Transformers' order:

logit bias -> penalties -> min_tokens -> logits_processors -> temperature -> top-k, top-p, min-p
"""

import hashlib
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from minipaged.outputs import Logprobs
from minipaged.request import Choice
from minipaged.sampling.logprobs import top_logprobs
from minipaged_kernels import Backend, Draw

GREEDY_BELOW = 1e-5  # dividing by less would overflow


class Sample(NamedTuple):
    token_id: int
    logprobs: Logprobs | None


def sample(
    choices: list[Choice], logits: Tensor, backend: Backend
) -> dict[Choice, Sample | Exception]:
    """`logits` is [choices, vocabulary], and is overwritten. A failure stays with its choice."""
    results: dict[Choice, Sample | Exception] = {}
    raw_logits = {}
    for choice, row in zip(choices, logits, strict=True):
        if choice.request.params.logprobs is not None:
            raw_logits[choice] = row.clone()
        try:
            adjust(choice, row)
        except Exception as error:  # a logits processor is the user's code
            results[choice] = error

    token_ids = backend.sample(logits, [plan_draw(choice, logits.shape[1]) for choice in choices])

    for choice, token_id in zip(choices, token_ids, strict=True):
        request, logprobs = choice.request, None
        if token_id < 0:
            problem = "No token can be sampled: the logits hold NaN, or every token is ruled out."
            results.setdefault(choice, ValueError(problem))
            continue
        if (count := request.params.logprobs) is not None:
            logprobs = top_logprobs(raw_logits[choice], token_id, count, request.tokenizer)
        results.setdefault(choice, Sample(token_id, logprobs))
    return results


def adjust(choice: Choice, logits: Tensor) -> None:
    """Apply, in place, all that depends on this sequence's history. `logits` is [vocabulary]."""
    request, params = choice.request, choice.request.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:  # counts the prompt too
        seen, penalty = list(set(choice.sequence.token_ids)), params.repetition_penalty
        scores = logits[seen]
        logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
    if params.presence_penalty or params.frequency_penalty:  # these count the output alone
        counts = Counter(choice.token_ids)
        times = logits.new_tensor(list(counts.values()))
        logits[list(counts)] -= params.presence_penalty + params.frequency_penalty * times
    if choice.num_generated < params.min_tokens:
        logits[list(request.end_token_ids)] = -torch.inf
    for processor in params.logits_processors or ():
        input_ids = torch.tensor([choice.sequence.token_ids], device=logits.device)
        scores = processor(input_ids, logits[None].clone())
        if not isinstance(scores, Tensor) or scores.shape != (1, len(logits)):
            raise ValueError(f"A logits processor must return a [1, {len(logits)}] tensor.")
        logits.copy_(scores[0])


def plan_draw(choice: Choice, vocab_size: int) -> Draw:
    params = choice.request.params
    return Draw(
        0.0 if params.temperature < GREEDY_BELOW else params.temperature,
        params.top_k if 0 < params.top_k < vocab_size else vocab_size,
        max(params.top_p, 1e-30),  # float32 would round less to 0
        params.min_p,
        uniform(choice.request.seed, choice.index, len(choice.sequence)),
    )


def uniform(seed: int, choice_index: int, position: int) -> float:
    """A random number in [0, 1) from no state, so batching and preemption cannot change it."""
    digest = hashlib.blake2b(b"%x %x %x" % (seed, choice_index, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24  # 24 bits: all that a float32 holds
