"""Each CPU kernel beside the reference and the limit: `python -m minipaged.bench.cpu_kernels`.

The shapes are SmolLM2-135M's. Every layer has its own weights and K/V, so that they come from
memory, as in a real step. The best of several runs counts, as it does for the ceilings.
"""

import itertools
import timeit
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import typer

from minipaged.bench.attention import BLOCK_SIZE, scattered_batch
from minipaged.runner.devices import fall_back
from minipaged_kernels import Backend, Draw
from minipaged_kernels.cpu import CpuBackend
from minipaged_kernels.cpu.ceilings import measure_ceilings
from minipaged_kernels.cpu.self_check import choose_layer
from minipaged_kernels.quantization import BYTES_PER_WEIGHT
from minipaged_kernels.reference import ReferenceBackend

MATRICES = [(960, 576), (576, 576), (3072, 576), (576, 1536)]  # outputs, inputs
HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 9, 3, 64, 49152


class Work(NamedTuple):
    run: Callable[[], object]
    operations: float
    bytes_read: float


def matmul(rows: int, ops: Backend, layers: int) -> Work:
    weights = [torch.randn(shape).bfloat16() for shape in MATRICES] * layers
    calls = [partial(ops.linear(w), ops.array(torch.randn(rows, w.shape[1]))) for w in weights]
    count = sum(weight.numel() for weight in weights)
    size = count * (BYTES_PER_WEIGHT if ops.quantized else 2)
    return Work(lambda: [len(call()) for call in calls], 2 * rows * count, size)


def attention(sequences: int, new: int, length: int, ops: Backend, layers: int) -> Work:
    batch = scattered_batch(sequences, new, length).on(ops)
    blocks = sequences * length // BLOCK_SIZE
    caches = [ops.allocate_cache(blocks, BLOCK_SIZE, KV_HEADS, HEAD_SIZE) for _ in range(layers)]
    for array in itertools.chain(*caches):
        torch.as_tensor(array).view(ops.kv_dtype).fill_(0.5)
    queries = ops.array(torch.randn(sequences * new, HEADS, HEAD_SIZE))
    return Work(
        lambda: [len(ops.attention(queries, cache, batch, 0.125)) for cache in caches],
        layers * sequences * 4 * HEADS * HEAD_SIZE * new * (length - (new - 1) / 2),
        layers * sequences * length * 2 * KV_HEADS * HEAD_SIZE * ops.kv_dtype.itemsize,
    )


def top_p(rows: int, ops: Backend, layers: int) -> Work:
    logits, draws = torch.randn(rows, VOCABULARY), [Draw(1, VOCABULARY, 0.9, 0, 0.5)] * rows
    return Work(lambda: ops.sample(logits, draws), 0, logits.nbytes)


CASES: dict[str, Callable[[Backend, int], Work]] = {
    "matmul, 1 row": partial(matmul, 1),
    "matmul, 4 rows": partial(matmul, 4),
    "matmul, 16 rows": partial(matmul, 16),
    "matmul, 512 rows": partial(matmul, 512),
    "attention, 32 decodes at 128": partial(attention, 32, 1, 128),
    "attention, 4 decodes at 1,600": partial(attention, 4, 1, 1600),
    "attention, 512 tokens of 1,024": partial(attention, 1, 512, 1024),
    "top-p, 32 rows": partial(top_p, 32),
}


def main(layers: int = 30, repeats: int = 30) -> None:
    backends: dict[str, Backend] = {
        "Reference": ReferenceBackend(torch.device("cpu"), torch.float32),
        "Tuned": CpuBackend(),
    }
    for name, quantized in {"bfloat16": False, "int8": True}.items():
        layer = choose_layer(torch.bfloat16, quantized, fall_back)
        backends[name] = CpuBackend(kv_dtype=torch.float16, layer=layer)
    rows = {name: [make(ops, layers) for ops in backends.values()] for name, make in CASES.items()}
    seconds: dict[Work, list[float]] = {work: [] for row in rows.values() for work in row}
    ceilings = []
    for _ in range(repeats):  # in rounds, so that a noisy minute does not hit one case alone
        ceilings.append(measure_ceilings())
        for work, times in seconds.items():
            times.append(timeit.timeit(work.run, number=1))
    arithmetic, memory = map(max, zip(*ceilings, strict=True))
    print(f"Ceilings: {arithmetic / 1e9:.0f} GFLOP/s and {memory / 1e9:.0f} GB/s. Times are in ms.")
    print(f"{'':32}", *(f"{name:>9}" for name in backends), "  Tuned's share of the limit")
    for name, row in rows.items():
        best, tuned = [min(seconds[work]) for work in row], row[1]
        least = max(tuned.operations / arithmetic, tuned.bytes_read / memory)
        print(f"{name:32}", *(f"{1000 * each:9.1f}" for each in best), f"{least / best[1]:28.0%}")


if __name__ == "__main__":
    typer.run(main)
