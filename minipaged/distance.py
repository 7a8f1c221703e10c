"""How far a cheaper number format's predictions are from those of Hugging Face in float32.

Answers cannot be compared: after one different token, the rest differs too. So both models are
given the same text, and their predictions are compared at each position.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class LogitsRecorder(list[Tensor]):
    """A logits processor that changes nothing, and keeps what it is shown."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.append(scores[0].to("cpu", copy=True))
        return scores


class Answer(NamedTuple):
    prompt: list[int]
    token_ids: list[int]
    logits: list[Tensor]  # ours, from which each token was chosen


class Distance(NamedTuple):
    positions: int
    mean_kl: float  # the Kullback-Leibler divergence of ours from the reference, in nats
    same_best: float  # the share of positions at which both rank the same token first


def measure_distance(reference: Any, answers: list[Answer]) -> Distance:
    kl, same, positions = 0.0, 0, 0
    for prompt, token_ids, logits in answers:
        with torch.no_grad():
            text = torch.tensor([prompt + token_ids[:-1]])
            expected = reference(text).logits[0, len(prompt) - 1 :]
        for theirs, ours in zip(expected, logits, strict=True):
            log_p, log_q = theirs.double().log_softmax(0), ours.double().log_softmax(0)
            kl += float((log_p.exp() * (log_p - log_q))[log_p.isfinite()].sum())
            same += int(theirs.argmax() == ours.argmax())
            positions += 1
    return Distance(positions, kl / positions, same / positions)
