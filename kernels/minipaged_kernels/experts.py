"""A mixture of experts in plain PyTorch: the reference's `route` and `experts`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from minipaged_kernels.interface import Linear, Routing

SIGMOID_EPS = 1e-6  # unlike a softmax's, the chosen sigmoids may all be nearly 0


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.float().sigmoid() if routing.uses_sigmoid else logits.float().softmax(-1)
    chosen = (scores + routing.bias).topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.normalises:
        weights = weights / (weights.sum(-1, keepdim=True) + SIGMOID_EPS * routing.uses_sigmoid)
    return chosen, weights * routing.scales[chosen]


@dataclass
class LoopedExperts:
    """Each chosen expert runs once, on all the rows that chose it."""

    layers: list[tuple[Linear, Linear]]  # for each expert: gate and up, then down
    activate: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        outputs = x.new_empty(*chosen.shape, x.shape[1])  # [tokens, top_k, hidden]
        for expert in chosen.unique().tolist():
            gate_up, down = self.layers[expert]
            tokens, ranks = torch.where(chosen == expert)
            outputs[tokens, ranks] = down(self.activate(gate_up(x[tokens])))
        return (outputs * weights[:, :, None]).sum(1).to(x.dtype)
