"""Choosing the next token for every row of a step's logits, in Transformers' order:

logit bias -> penalties -> bans and masks -> logits_processors -> temperature -> top-k, top-p, min-p

Each stage treats the whole batch at once, so a GPU is waited for only when the tokens come back.
"""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from minipaged.outputs import Logprobs
from minipaged.sampling.logprobs import rank_tokens
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.penalties import TokenCounts, apply_logit_bias, apply_penalties
from minipaged.sampling.processors import run_processors
from minipaged_kernels import Backend, Draw

GREEDY_BELOW = 1e-5  # dividing by less would overflow
_EMPTY_HASH = hashlib.blake2b(digest_size=3)  # 24 bits: all that a float32 holds


@dataclass(slots=True)
class SamplingRow:
    params: SamplingParams
    history: list[int]  # the token ids so far
    counts: TokenCounts | None  # of the history, if there is a penalty
    position: int  # of the token to draw
    seed: int
    choice_index: int
    banned: Collection[int] = ()
    bitmask: bytes | None = None  # a bit for each token: 1 if it is allowed


@dataclass(slots=True)
class Sample:
    token_id: int
    logprobs: Logprobs | None = None
    error: Exception | None = None  # if there is one, the token means nothing


class NoTokenAllowedError(ValueError):
    """The request's own settings leave nothing to draw."""


def sample(rows: Sequence[SamplingRow], logits: Tensor, backend: Backend) -> list[Sample]:
    """`logits` is [rows, vocabulary], and is overwritten."""
    scored = [i for i, row in enumerate(rows) if row.params.logprobs is not None]
    logprobs = logits[scored].log_softmax(-1) if scored else None

    if biases := {i: row.params.logit_bias for i, row in enumerate(rows) if row.params.logit_bias}:
        apply_logit_bias(logits, biases, backend)
    if counted := {i: (row.params, row.counts) for i, row in enumerate(rows) if row.counts}:
        apply_penalties(logits, counted, backend)
    apply_bans_and_masks(rows, logits, backend)
    errors: dict[int, Exception] = {}
    for i, row in enumerate(rows):
        if row.params.logits_processors:
            try:
                run_processors(row.params.logits_processors, row.history, logits[i])
            except Exception as error:  # the user's code fails its own row alone
                errors[i] = error

    vocab_size = logits.shape[1]
    token_ids = backend.sample(logits, [plan_draw(row, vocab_size) for row in rows])
    samples = list(map(Sample, token_ids))
    if logprobs is not None:
        counts = [rows[i].params.logprobs or 0 for i in scored]
        ranked = rank_tokens(logprobs, [token_ids[i] for i in scored], counts)
        for i, entry in zip(scored, ranked, strict=True):
            samples[i].logprobs = entry
    for i, token_id in enumerate(token_ids):
        if token_id < 0 or i in errors:
            samples[i].error = errors.get(i) or why_no_token(logits[i])
    return samples


def apply_bans_and_masks(rows: Sequence[SamplingRow], logits: Tensor, backend: Backend) -> None:
    bans = {i: dict.fromkeys(row.banned, -math.inf) for i, row in enumerate(rows) if row.banned}
    if bans:
        apply_logit_bias(logits, bans, backend)
    masks = {i: np.frombuffer(row.bitmask, np.uint8) for i, row in enumerate(rows) if row.bitmask}
    if masks:
        masked, bitmasks = np.array(list(masks), np.int64), np.stack(list(masks.values()))
        backend.apply_token_bitmasks(logits, backend.array(masked), backend.array(bitmasks))


def why_no_token(logits: Tensor) -> ValueError:
    if logits.isnan().any():
        return ValueError("Nothing to sample: the logits hold NaN.")
    return NoTokenAllowedError("Nothing to sample: every token is ruled out.")


def plan_draw(row: SamplingRow, vocab_size: int) -> Draw:
    params = row.params
    if params.temperature < GREEDY_BELOW:
        return Draw(0.0, vocab_size, 1.0, 0.0, 0.0)
    top_k = params.top_k if 0 < params.top_k < vocab_size else vocab_size
    top_p = params.top_p if params.top_p > 1e-30 else 1e-30  # float32 would round less to 0
    number = uniform(row.seed, row.choice_index, row.position)
    return Draw(params.temperature, top_k, top_p, params.min_p, number)


def uniform(seed: int, choice_index: int, position: int) -> float:
    """A random number in [0, 1) from no state, so batching and preemption cannot change it."""
    hasher = _EMPTY_HASH.copy()
    hasher.update(b"%x %x %x" % (seed, choice_index, position))
    return int.from_bytes(hasher.digest()) / 2**24
