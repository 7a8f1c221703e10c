"""Launching the Triton kernels. Matmuls (cuBLAS), sampling and the layout are the reference's."""

import os

import torch
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from minipaged_kernels.gpu import AMPERE, is_older_than, rowwise
from minipaged_kernels.gpu.attention import Build, paged_attention
from minipaged_kernels.gpu.graphs import cuda_graphs
from minipaged_kernels.interface import Activation, Batch, Graphs, KVCache
from minipaged_kernels.reference import ReferenceBackend

# Keep fused multiply-adds, which Triton 3.10 turns off by default and 3.9 warns about.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

PROGRAMS_PER_MULTIPROCESSOR = 4
ACTIVATION_COLUMNS = 1024


class TritonBackend(ReferenceBackend):
    name = "triton"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, kv_dtype)
        multiprocessors = 4  # the interpreter pretends to be a small GPU
        if device.type == "cuda":
            multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        self.programs = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
        self.tensor_cores = not is_older_than(AMPERE, device)
        self.too_large: set[Build] = set()  # for this GPU's shared memory

    def graphs(self, longest_chunk: int) -> Graphs | None:
        return cuda_graphs() if self.device.type == "cuda" else None

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._add_norm(residual, x, weight, None, eps)

    def add_layer_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return self._add_norm(residual, x, weight, bias, eps)

    def _add_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        tokens, size = x.shape
        out = torch.empty_like(x)
        rowwise.add_norm[(tokens,)](
            residual, x, weight, weight if bias is None else bias, out, eps,
            SIZE=size, PADDED=padded(size), LAYER_NORM=bias is not None,
            num_warps=8 if size > 2048 else 4,
        )  # fmt: skip
        return out

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        heads, head_size = weight.shape
        rowwise.norm_heads[(len(qkv),)](
            qkv, weight, eps, WIDTH=qkv.shape[1], HEADS=heads, HEAD_SIZE=head_size,
            PADDED_HEADS=padded(heads), DIMS=padded(head_size),
        )  # fmt: skip

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        tokens, size = len(x), x.shape[1] // (1 + gated)
        out = x.new_empty((tokens, size))
        rowwise.activate[(tokens, cdiv(size, ACTIVATION_COLUMNS))](
            x, out, SIZE=size, COLUMNS=ACTIVATION_COLUMNS, ACTIVATION=activation.value, GATED=gated
        )
        return out

    def write_cache(
        self, qkv: Tensor, cache: KVCache, batch: Batch, rotation: Tensor | None = None
    ) -> Tensor:
        kv_heads, head_size = cache.keys.shape[2:]
        heads = qkv.shape[1] // head_size - 2 * kv_heads
        queries = qkv.new_empty((len(qkv), heads, head_size))
        rowwise.write_cache[(len(qkv),)](
            qkv, qkv if rotation is None else rotation, batch.slots, queries, *cache,
            HEADS=heads, KV_HEADS=kv_heads, HEAD_SIZE=head_size, PADDED_HEADS=padded(heads),
            PADDED_KV_HEADS=padded(kv_heads), PADDED_HALF=padded(cdiv(head_size, 2)),
            ROPE=rotation is not None,
        )  # fmt: skip
        return queries

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        return paged_attention(
            queries, cache, batch, scale, window, self.programs, self.tensor_cores, self.too_large
        )
