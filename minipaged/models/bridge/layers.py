"""What stands in for a Transformers model's matrices, so that they stay in 16 bits or in int8."""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from minipaged.models.bridge.deferred import read, read_each
from minipaged_kernels import Activation, Backend, Linear

ROUTER = re.compile(r"router|(^|\.)(shared_expert_)?gate(\.|$)")
ACTIVATIONS = {
    "SiLU": Activation.SILU,
    "SiLUActivation": Activation.SILU,
    "GELUActivation": Activation.GELU,
    "GELUTanh": Activation.GELU_TANH,
    "NewGELUActivation": Activation.GELU_TANH,
    "ReLU": Activation.RELU,
}
DESCRIPTIONS = (Tensor.dtype.__get__, Tensor.device.__get__, Tensor.shape.__get__)  # type: ignore[attr-defined]


class Role(Enum):
    """How a parameter is kept on a back end that has its own matmul."""

    LINEAR = auto()
    ROUTER = auto()  # never quantised: rounding it changes which experts run
    EMBEDDING = auto()
    EXPERTS = auto()
    OTHER_EXPERTS = auto()  # on Transformers' code, and widened as they are chosen
    PLAIN = auto()  # in the activations' dtype


def role_of(model: nn.Module, name: str) -> Role:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    # A subclass of Linear may compute something else.
    if attribute == "weight" and (type(module) is nn.Linear or _is_conv1d(module)):
        return Role.ROUTER if ROUTER.search(path) else Role.LINEAR
    if attribute == "weight" and isinstance(module, nn.Embedding) and module.max_norm is None:
        return Role.EMBEDDING
    if getattr(module, attribute).dim() == 3:
        return Role.EXPERTS if _are_gated_mlps(module) else Role.OTHER_EXPERTS
    return Role.PLAIN


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which is stored transposed."""
    return type(module).__name__ == "Conv1D"


def _are_gated_mlps(module: Any) -> bool:
    """Judged by what Transformers' `use_experts_implementation` declares for any kernel's use."""
    gate = getattr(module, "_apply_gate", None)
    return (
        getattr(gate, "__name__", None) == "_default_apply_gate"
        and module.state_dict().keys() == {"gate_up_proj", "down_proj"}
        and getattr(module, "is_concatenated", True)
        and not getattr(module, "has_post_expert_norm", False)
        and type(module.act_fn).__name__ in ACTIVATIONS
    )


class NarrowWeight(Tensor):
    """Seems to be in the activations' dtype, but only the rows that are used are ever widened.

    It takes a parameter's place, so a module keeps its own `forward`, such as Gemma's scaling.
    """

    rows: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, rows: Callable[[Tensor], Tensor], shape: torch.Size, backend: Backend) -> Tensor:
        one = torch.empty((), dtype=backend.dtype, device=backend.device)
        self = one.expand(shape).as_subclass(cls)
        self.rows = rows
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DESCRIPTIONS:
            return super().__torch_function__(func, types, args)
        if func is F.embedding:
            return args[1].rows(args[0])
        if func is Tensor.__getitem__ and _is_row_number(args[1]):
            return args[0].rows(torch.as_tensor(args[1]))
        args, kwargs = tree_map_only(cls, _widen_whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_row_number(index: Any) -> bool:
    is_integer = type(index) is int or (isinstance(index, Tensor) and index.dtype == torch.int64)
    return is_integer and bool((torch.as_tensor(index) >= 0).all())


def _widen_whole(weight: NarrowWeight) -> Tensor:
    return weight.rows(torch.arange(weight.shape[0], device=weight.device))


def packed_weight(packed: Linear, shape: torch.Size, backend: Backend) -> Tensor:
    def rows(ids: Tensor) -> Tensor:
        if ids.numel() and not 0 <= ids.min() <= ids.max() < shape[0]:  # the kernels check none
            raise IndexError(f"an index is out of range for a matrix of {shape[0]} rows")
        found = packed.lookup(backend.array(ids.flatten().long()))
        return torch.as_tensor(found).view(*ids.shape, shape[1])

    return NarrowWeight.of(rows, shape, backend)


def stored_weight(weight: Tensor, backend: Backend) -> Tensor:
    dtype = min(backend.dtype, weight.dtype, key=lambda each: each.itemsize)
    kept = torch.empty(weight.shape, dtype=dtype, device=backend.device)
    for place, expert in zip(kept, read_each(weight), strict=True):
        place.copy_(expert)
    return NarrowWeight.of(lambda ids: kept[ids].to(backend.dtype), weight.shape, backend)


class KernelLinear(nn.Module):
    """An `nn.Linear` on the back end's own matmul: packed, or quantised."""

    def __init__(
        self, own: Any, backend: Backend, role: Role, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        super().__init__()
        weight = read(weight).T if _is_conv1d(own) else read(weight)
        bias = None if bias is None else read(bias)
        self.out_features, self.in_features = weight.shape
        self.backend, self.packed = backend, backend.linear(weight, bias, role is Role.ROUTER)
        # These two are for the few models that reach past `forward`, and for a tied embedding.
        self.weight = packed_weight(self.packed, weight.shape, backend)
        self.bias = None if bias is None else bias.to(backend.dtype, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.backend.array(x.reshape(-1, self.in_features).to(self.backend.dtype))
        return torch.as_tensor(self.packed(rows)).view(*x.shape[:-1], self.out_features)


class KernelExperts(nn.Module):
    """A layer's experts on the back end's kernel. The model's own router still chooses them."""

    def __init__(self, own: Any, backend: Backend, gate_up_proj: Tensor, down_proj: Tensor) -> None:
        super().__init__()
        pairs = zip(read_each(gate_up_proj), read_each(down_proj), strict=True)
        matrices = ((a.T, b.T) if own.is_transposed else (a, b) for a, b in pairs)
        activation = ACTIVATIONS[type(own.act_fn).__name__]
        self.backend, self.num_experts = backend, len(down_proj)
        self.packed = backend.experts(matrices, self.num_experts, activation)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arrays = hidden_states.to(self.backend.dtype), top_k_index.long(), top_k_weights.float()
        return torch.as_tensor(self.packed(*map(self.backend.array, arrays)))
