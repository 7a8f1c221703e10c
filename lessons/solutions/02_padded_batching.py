"""Solutions to lesson 2."""

import torch
from torch import Tensor


def pad_cells(prompt_lengths: list[int], answer_lengths: list[int]) -> int:
    width = max(prompt_lengths) + max(answer_lengths)
    return len(prompt_lengths) * width - sum(prompt_lengths) - sum(answer_lengths)


def last_logits(logits: Tensor, mask: Tensor) -> Tensor:
    return logits[torch.arange(len(logits)), mask.sum(dim=1) - 1]
