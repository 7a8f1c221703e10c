"""The least time that a workload could take on this CPU, in float32 arithmetic."""

from itertools import takewhile
from typing import Any

import torch

from minipaged.bench.workloads import Job
from minipaged.loading.pretrained import Pretrained
from minipaged.models.base import ModelShape, experts_per_token
from minipaged.models.bridge.support import count_parameters
from minipaged.models.layer_memory import KV
from minipaged_kernels.cpu.ceilings import Ceilings, measure_ceilings


def has_a_limit(pretrained: Pretrained) -> bool:
    """The formula is for a dense model of floats in which every layer attends to every token."""
    is_plain = all(isinstance(each, KV) and not each.window for each in pretrained.shape.memories)
    return is_plain and not (experts_per_token(pretrained.config) or pretrained.quantized.weights)


def speed_limit(config: Any, jobs: list[Job]) -> dict[str, float]:
    """The ceilings are measured now, since a shared machine's speed drifts."""
    ceilings, shape = measure_ceilings(), ModelShape.from_config(config)
    layer_weights = count_parameters(config, layers_only=True)
    weight_size = (config.dtype or torch.float32).itemsize
    seconds = least_seconds(jobs, shape, layer_weights, weight_size, ceilings)
    tokens = sum(job.output_length for job in jobs)
    return {**ceilings._asdict(), "tokens_per_second": tokens / seconds}


def describe_limit(limit: dict[str, float], ours: float) -> str:
    operations, memory = limit["operations_per_second"], limit["bytes_per_second"]
    tokens = limit["tokens_per_second"]
    return (
        f"At {operations / 1e9:,.0f} GFLOP/s and {memory / 1e9:,.0f} GB/s, the limit is "
        f"{tokens:,.1f} tokens/s. We reach {ours / tokens:.0%}."
    )


def least_seconds(
    jobs: list[Job], shape: ModelShape, layer_weights: int, weight_size: int, ceilings: Ceilings
) -> float:
    """All prompts at the speed of arithmetic, then steps at that of whichever is slower.

    Only matrices and attention count, and a common prefix is computed and read once.
    """
    columns = zip(*(job.prompt for job in jobs), strict=False)
    common = len(list(takewhile(lambda ids: len(set(ids)) == 1, columns)))
    head_weights = shape.vocab_size * shape.hidden_size
    per_key = 4 * shape.layers * shape.heads * shape.head_size

    def prompt_operations(length: int) -> float:
        return 2 * layer_weights * length + per_key * length * (length + 1) / 2

    own = sum(prompt_operations(len(job.prompt)) - prompt_operations(common) for job in jobs)
    operations = prompt_operations(common) + own + 2 * head_weights * len(jobs)
    seconds = operations / ceilings.operations_per_second
    for step in range(1, max(job.output_length for job in jobs)):
        contexts = [len(job.prompt) + step for job in jobs if step < job.output_length]
        operations = 2 * (layer_weights + head_weights) * len(contexts) + per_key * sum(contexts)
        stored = sum(contexts) - common * (len(contexts) - 1)
        read = (layer_weights + head_weights) * weight_size
        read += stored * shape.kv_bytes_per_token(torch.float32)
        seconds += max(
            operations / ceilings.operations_per_second, read / ceilings.bytes_per_second
        )
    return seconds
