"""Solutions to lesson 4."""

import torch
from torch import Tensor


def merge_halves(
    best_a: Tensor, total_a: Tensor, out_a: Tensor, best_b: Tensor, total_b: Tensor, out_b: Tensor
) -> Tensor:
    best = torch.maximum(best_a, best_b)
    weight_a, weight_b = total_a * torch.exp(best_a - best), total_b * torch.exp(best_b - best)
    return (weight_a * out_a + weight_b * out_b) / (weight_a + weight_b)
