"""Running a user's `logits_processors`, which have the interface of Transformers' own."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def run_processors(
    processors: Iterable[Callable[[Tensor, Tensor], Tensor]], history: list[int], logits: Tensor
) -> None:
    """`logits` is [vocabulary], and is overwritten."""
    input_ids = torch.tensor([history], device=logits.device)
    for processor in processors:
        scores = processor(input_ids, logits[None].clone())
        if not isinstance(scores, Tensor) or scores.shape != (1, len(logits)):
            raise ValueError(f"A logits processor must return a [1, {len(logits)}] tensor.")
        logits.copy_(scores[0])
