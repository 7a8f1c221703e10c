"""One rank's share of the weights. The model's code does not know that it has only a share.

Matrices that open a block (QKV, gate, up) are cut by output, so each rank computes whole heads and
whole MLP units on its own. The matrix that closes the block is cut by input, which leaves each
rank with a partial sum. An all-reduce adds those up: two a layer, and nothing else.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from minipaged.loading.pretrained import Pretrained
from minipaged.models.base import Model, ModelShape
from minipaged.models.weights import Weights
from minipaged_kernels import Array, Backend, Linear

ROW_PARALLEL = re.compile(r"(o_proj|down_proj|c_proj)\b")


@dataclass(frozen=True)
class Share:
    shape: ModelShape  # of the whole model
    rank: int
    size: int
    all_reduce: Callable[[Tensor], None]  # over all ranks, in place

    def of(self, count: int) -> range:
        """If it does not divide, earlier ranks get more."""
        each, extra = divmod(count, self.size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def of_heads(self, tensor: Tensor, axis: int) -> Tensor:
        """Query heads go where their KV head goes."""
        mine, width = self.of(self.shape.kv_heads), tensor.shape[axis] // self.shape.kv_heads
        return tensor.narrow(axis, mine.start * width, len(mine) * width)

    def of_units(self, tensor: Tensor, axis: int) -> Tensor:
        mine = self.of(tensor.shape[axis])
        return tensor.narrow(axis, mine.start, len(mine))


class RowParallelLinear:
    def __init__(self, part: Linear, share: Share) -> None:
        self.part, self.share, self.lookup = part, share, part.lookup

    def __call__(self, x: Array) -> Array:
        out = self.part(x)
        self.share.all_reduce(torch.as_tensor(out))
        return out


@dataclass(frozen=True, kw_only=True)
class ShardedWeights(Weights):
    share: Share

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        return self._with_all_reduce(next(iter(outputs)), super().linear(outputs, inputs, bias))

    def conv1d(self, name: str, outputs: int, inputs: int) -> Linear:
        return self._with_all_reduce(name, super().conv1d(name, outputs, inputs))

    def repeated_vectors(self, counts: dict[str, int], size: int) -> Array:
        if "q_norm.weight" in counts:  # one row a head
            mine, whole = len(self.share.of(self.share.shape.kv_heads)), self.share.shape.kv_heads
            counts = {name: heads // whole * mine for name, heads in counts.items()}
        return super().repeated_vectors(counts, size)

    def embedding_and_head(self, name: str, config: Any) -> tuple[Linear, Linear]:
        if self.share.rank == 0 or config.tie_word_embeddings:
            return super().embedding_and_head(name, config)
        embedding = self.linear({name: config.vocab_size}, config.hidden_size, bias=False)
        self.checkpoint.take("lm_head.weight")  # and drop it: only rank 0 computes logits
        return embedding, embedding

    def _with_all_reduce(self, name: str, part: Linear) -> Linear:
        return RowParallelLinear(part, self.share) if ROW_PARALLEL.search(name) else part

    def _take(self, name: str, *shape: int) -> Tensor:
        """The whole tensor is only a view of the file, until our part of it is copied."""
        whole, share, name = super()._take(name, *shape), self.share, self.prefix + name
        if not (place := re.search(r"\.(self_attn|attn|mlp)\.", name)) or "norm" in name:
            return whole
        cut = share.of_units if place[1] == "mlp" else share.of_heads
        outputs, inputs = (-1, 0) if ".c_" in name else (0, -1)  # GPT-2's are transposed
        if ".c_attn." in name:
            return torch.cat([cut(third, outputs) for third in whole.chunk(3, outputs)], outputs)
        if not ROW_PARALLEL.search(name):
            return cut(whole, outputs)
        return whole * (share.rank == 0) if name.endswith("bias") else cut(whole, inputs)


@dataclass(frozen=True)
class ShardedPretrained(Pretrained):
    share: Share

    def weights(self, backend: Backend) -> Weights:
        return ShardedWeights(self.checkpoint(), backend, share=self.share)

    def load(self, backend: Backend) -> Model:
        model, whole = super().load(backend), self.share.shape
        kv_heads = len(self.share.of(whole.kv_heads))
        heads = whole.heads // whole.kv_heads * kv_heads
        model.shape = replace(whole, heads=heads, kv_heads=kv_heads)  # which sizes the cache
        return model

    def stored_bytes(self) -> float:
        return super().stored_bytes() / self.share.size
