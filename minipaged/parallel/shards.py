"""One rank's share of the weights. The model's code does not know that it has only a share.

Matrices that open a block (QKV, gate, up) are column-parallel, so each rank computes whole heads
and whole MLP units on its own. The matrix that closes the block is row-parallel, which leaves each
rank with a partial sum. An all-reduce adds those up: two a layer, and nothing else.

Each definition's `TENSOR_PARALLEL_PLAN` says which of its tensors is which.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minipaged.loading.loader import load_model
from minipaged.loading.pretrained import Pretrained
from minipaged.models.base import Model, ModelShape
from minipaged.models.layer_memory import KV
from minipaged.models.splits import (
    By,
    ColumnParallel,
    PerHead,
    Plan,
    Replicated,
    RowParallel,
    Split,
)
from minipaged.models.weights import Weights
from minipaged_kernels import Array, Backend, Linear
from minipaged_kernels.matrices import Matrix


@dataclass(frozen=True)
class Share:
    shape: ModelShape  # of the whole model
    rank: int
    size: int
    all_reduce: Callable[[Tensor], None]  # over all ranks, in place

    def of(self, count: int) -> range:
        """If it does not divide, earlier ranks get one more."""
        each, extra = divmod(count, self.size)
        start, stop = (rank * each + min(rank, extra) for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def count_heads(self, heads: int) -> int:
        """How many of these query heads, or KV heads, are this rank's."""
        return heads // self.shape.kv_heads * len(self.of(self.shape.kv_heads))

    def cut(self, tensor: Matrix, axis: int, by: By) -> Matrix:
        pieces = self.shape.kv_heads if by == "heads" else tensor.shape[axis]
        mine, width = self.of(pieces), tensor.shape[axis] // pieces
        return tensor.narrow(axis, mine.start * width, len(mine) * width)


def load_share(pretrained: Pretrained, backend: Backend, share: Share) -> Model:
    assert pretrained.definition  # tensor parallelism opens a model with model_impl="native"
    plan = pretrained.definition.tensor_parallel_plan or {}
    model = load_model(pretrained, backend, partial(ShardedWeights, share=share, plan=plan))
    heads, kv_heads = share.count_heads(share.shape.heads), share.count_heads(share.shape.kv_heads)
    per_layer = [m._replace(kv_heads=kv_heads) for m in share.shape.per_layer if isinstance(m, KV)]
    # The shape sizes the cache.
    model.shape = replace(share.shape, heads=heads, kv_heads=kv_heads, per_layer=tuple(per_layer))
    return model


class RowParallelLinear:
    def __init__(self, part: Linear, share: Share) -> None:
        self.part, self.share, self.lookup = part, share, part.lookup

    def __call__(self, x: Array) -> Array:
        out = self.part(x)
        self.share.all_reduce(torch.as_tensor(out))
        return out


@dataclass(frozen=True, kw_only=True)
class ShardedWeights(Weights):
    """A whole tensor is only a view of the file, until our part of it is copied."""

    share: Share
    plan: Plan

    def repeated_vectors(self, counts: dict[str, int], size: int) -> Array:
        mine = {}
        for name, count in counts.items():
            module, _, _ = name.rpartition(".")  # without "weight" or "bias"
            match self._split(module):
                case PerHead():
                    mine[name] = self.share.count_heads(count)
                case Replicated():
                    mine[name] = count
                case other:
                    raise ValueError(f"The vector {name!r} cannot be split as {other}.")
        return super().repeated_vectors(mine, size)

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        return self._with_all_reduce(list(outputs), super().linear(outputs, inputs, bias))

    def conv1d(self, name: str, outputs: int, inputs: int) -> Linear:
        return self._with_all_reduce([name], super().conv1d(name, outputs, inputs))

    def embedding_and_head(self, name: str, config: Any) -> tuple[Linear, Linear]:
        if self.share.rank == 0 or config.tie_word_embeddings:
            return super().embedding_and_head(name, config)
        embedding = self.linear({name: config.vocab_size}, config.hidden_size, bias=False)
        self.checkpoint.take("lm_head.weight")  # and drop it: only rank 0 computes logits
        return embedding, embedding

    def _matrix(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Matrix:
        whole = super()._matrix(name, outputs, inputs, is_transposed)
        match self._split(name):
            case ColumnParallel() as split:
                return whole[self._own_outputs(outputs, split)]
            case RowParallel(by):
                return self.share.cut(whole, axis=1, by=by)
            case Replicated():
                return whole
            case other:
                raise ValueError(f"The matrix {name!r} cannot be split as {other}.")

    def _bias(self, name: str, outputs: int) -> Tensor:
        whole, split = super()._bias(name, outputs), self._split(name)
        if isinstance(split, ColumnParallel):
            return whole[self._own_outputs(outputs, split)]
        if isinstance(split, RowParallel) and self.share.rank > 0:
            return torch.zeros_like(whole)  # or the all-reduce would add it once for each rank
        return whole

    def _own_outputs(self, outputs: int, split: ColumnParallel) -> Tensor:
        """The numbers of this rank's rows."""
        rows = torch.arange(outputs).view(split.fused, -1)
        return torch.as_tensor(self.share.cut(rows, axis=1, by=split.by)).flatten()

    def _with_all_reduce(self, names: list[str], part: Linear) -> Linear:
        is_partial = any(isinstance(self._split(name), RowParallel) for name in names)
        return RowParallelLinear(part, self.share) if is_partial else part

    def _split(self, module: str) -> Split:
        key = re.sub(r"\.\d+\.", ".*.", self.prefix + module)
        if key not in self.plan:
            raise ValueError(f"The model's TENSOR_PARALLEL_PLAN does not say how {key!r} is split.")
        return self.plan[key]
