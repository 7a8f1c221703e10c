"""A gated MLP, and a mixture of them with its router."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minipaged import checks
from minipaged.models.weights import Weights
from minipaged_kernels import Activation, Array, Routing
from minipaged_kernels.matrices import Matrix, Stacked, stack


class Names(NamedTuple):
    """What a checkpoint calls the three matrices."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


class MLPShape(NamedTuple):
    hidden: int
    inner: int
    activation: Activation
    names: Names = Names()


class MLP:
    def __init__(self, weights: Weights, shape: MLPShape) -> None:
        hidden, inner, self.activation, names = shape
        self.backend = weights.backend
        self.gate_up = weights.linear({names.gate: inner, names.up: inner}, hidden, bias=False)
        self.down = weights.linear({names.down: hidden}, inner, bias=False)

    def __call__(self, x: Array) -> Array:
        return self.down(self.backend.activate(self.gate_up(x), self.activation, gated=True))


class MixtureOfExperts:
    """A router chooses `top_k` MLPs for each token, and their outputs are weighed and summed."""

    def __init__(
        self,
        weights: Weights,
        shape: MLPShape,
        router: Tensor,  # [experts, hidden]
        top_k: int,
        *,
        uses_sigmoid: bool = False,
        normalises: bool = True,
        bias: Tensor | float = 0.0,
        scales: Tensor | float = 1.0,
    ) -> None:
        self.backend, count = weights.backend, len(router)
        # Rounding a router changes which experts run, and saves next to nothing.
        self.router = self.backend.linear(router, in_floats=True)
        bias, scales = (weights.floats(torch.as_tensor(x).expand(count)) for x in (bias, scales))
        self.routing = Routing(top_k, uses_sigmoid, bias, normalises, scales)
        matrices = expert_matrices(weights.under("experts."), count, shape)
        self.experts = self.backend.experts(matrices, count, shape.activation)

    def __call__(self, x: Array, router_input: Array | None = None) -> Array:
        logits = self.router(x if router_input is None else router_input)
        return self.experts(x, *self.backend.route(logits, self.routing))


def expert_matrices(
    weights: Weights, count: int, shape: MLPShape
) -> Iterator[tuple[Stacked, Matrix]]:
    """A checkpoint has either two tensors for all the experts, or three for each."""
    hidden, inner, _, names = shape
    if "gate_up_proj" in weights:
        gate_up = weights.take("gate_up_proj", count, 2 * inner, hidden)
        yield from zip(gate_up, weights.take("down_proj", count, hidden, inner), strict=True)
        return
    for index in range(count):
        expert = weights.under(f"{index}.")
        gate, up = (expert.take_matrix(f"{name}.weight", inner, hidden) for name in names[:2])
        down = expert.take_matrix(f"{names.down}.weight", hidden, inner)
        yield stack([gate, up]), down


def check_top_k(config: Any, option: str) -> None:
    """The kernels check no bounds."""
    count = checks.integer("num_experts", config.num_experts, 1)
    checks.integer(option, getattr(config, option), 1, count)
