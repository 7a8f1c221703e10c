"""Checking the Triton kernels against the reference at start, as the GPU may be an untested one."""

import math

import numpy as np
import torch
from torch import Tensor

from minipaged_kernels.interface import Activation, Backend, Batch
from minipaged_kernels.reference import ReferenceBackend
from minipaged_kernels.tolerance import TOLERANCE, require_close

CONTEXT = 600  # long enough to be split


def check_kernels(
    backend: Backend, heads: int, kv_heads: int, head_size: int, block_size: int
) -> None:
    """Run every kernel at a model's shape, and raise if one differs from the reference."""
    cpu = torch.device("cpu")  # where TF32 cannot be on
    reference = ReferenceBackend(cpu, backend.dtype, backend.kv_dtype)
    tolerance = max(TOLERANCE[backend.dtype], TOLERANCE[backend.kv_dtype])
    shape = heads, kv_heads, head_size, block_size
    expected = _exercise(reference, *shape)
    for name, actual in _exercise(backend, *shape).items():
        require_close(name, actual.cpu(), expected[name], tolerance)


def _exercise(
    ops: Backend, heads: int, kv_heads: int, head_size: int, block_size: int
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(ops.device, ops.dtype)

    width, results = heads * head_size, {}
    rows = random(2, width), random(2, width), random(width)
    results["RMS norm"] = ops.add_rms_norm(*rows, 1e-5)
    results["layer norm"] = ops.add_layer_norm(*rows, random(width), 1e-5)
    for activation in Activation:
        results[activation.name] = ops.activate(random(2, 2 * width), activation, gated=True)
    results["QK norm"] = random(2, width)
    ops.norm_heads(results["QK norm"], random(heads, head_size), 1e-5)

    num_blocks = math.ceil(CONTEXT / block_size)
    cache = ops.allocate_cache(num_blocks, block_size, kv_heads, head_size)
    for array in cache:
        array.copy_(random(*array.shape))
    frequencies = ops.array(torch.rand(head_size // 2, generator=generator))
    # Attention has three builds. Running each here also keeps compilation out of later steps.
    spans = {"prompt": (0, 5), "decode": (5, 6), "split decode": (CONTEXT - 1, CONTEXT)}
    for name, (start, end) in spans.items():
        table = np.arange(num_blocks)[::-1][: math.ceil(end / block_size)].copy()
        positions = np.arange(start, end)
        slots = table[positions // block_size] * block_size + positions % block_size
        starts, lengths = np.array([0, end - start]), np.array([end])
        token_ids = np.zeros_like(positions)
        batch = Batch(token_ids, positions, slots, starts, lengths, table[None]).on(ops)
        rotation = None if head_size % 2 else ops.rotation(batch.positions, frequencies, 1.0)
        qkv = random(end - start, (heads + 2 * kv_heads) * head_size)
        queries = ops.write_cache(qkv, cache, batch, rotation)
        results[f"attention ({name})"] = ops.attention(queries, cache, batch, head_size**-0.5)
        results[f"attention ({name}, in a window)"] = ops.attention(queries, cache, batch, 0.1, 3)
    return results


if __name__ == "__main__":  # for a caller that must know before it imports Triton itself
    from minipaged_kernels.gpu.backend import TritonBackend

    check_kernels(TritonBackend(torch.device("cuda"), torch.float32), 12, 12, 64, block_size=4)
