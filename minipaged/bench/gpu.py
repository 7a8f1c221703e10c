"""The GPU benchmark: `python -m minipaged.bench.gpu`. Random weights, so it needs no network."""

import dataclasses
import json
import tempfile
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console
from rich.table import Table

from minipaged.bench.attention import AttentionResult, copy_bandwidth, measure_attention, time_call
from minipaged.bench.report import environment, throughput_table
from minipaged.bench.shapes import SHAPES, decoder
from minipaged.bench.workloads import Workload, uniform
from minipaged.config import EngineConfig
from minipaged.models.base import ModelShape
from minipaged.runner.devices import FallbackWarning, choose_backend, choose_device, choose_dtype
from minipaged_kernels import Backend, Draw


class Plan(NamedTuple):
    models: dict[str, dict[str, Any]]
    attention_cases: list[tuple[int, int, int]]  # sequences, queries of each, context
    copy_bytes: int
    workload: Workload
    options: dict[str, Any]


FULL = Plan(
    models={name: SHAPES[name] for name in ("Qwen3-0.6B", "Llama-3-8B")},
    attention_cases=[(256, 1, 1024), (64, 1, 1024), (8, 1, 8192), (1, 1, 8192), (8, 1024, 1024)],
    copy_bytes=2**30,
    workload=Workload(256, uniform(100, 1024), uniform(100, 1024)),
    options={"device": "cuda", "dtype": "bfloat16", "max_model_len": 2048},
)
TOY = Plan(
    models={"toy": decoder("qwen3", 1, 32, 64, 2, 1, head_dim=16, vocab_size=100)},
    attention_cases=[(2, 1, 32), (1, 16, 16)],
    copy_bytes=2**20,
    workload=Workload(3, uniform(4, 12), uniform(2, 4)),
    options={"device": "cpu", "attention_backend": "triton", "max_model_len": 32},
)


def main(
    toy: Annotated[bool, typer.Option(help="Tiny sizes on the CPU, to test this script.")] = False,
    peer_seconds: Annotated[float, typer.Option(help="When to cut a slow peer short.")] = 15,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write results here.")] = None,
) -> None:
    warnings.simplefilter("error", FallbackWarning)
    plan = TOY if toy else FULL
    engine = EngineConfig(**plan.options)
    device = choose_device(engine)
    from transformers import AutoConfig  # late: see `choose_device`

    from minipaged.bench.measure import compare
    from minipaged.bench.systems import Setup

    console = Console()
    if toy:
        console.print("Toy run in Triton's interpreter: these times say nothing about speed.")
    systems = ["minipaged", "hf-padded", "hf-continuous"]
    systems += ["vllm"] if find_spec("vllm") and not toy else []
    copy_rate = copy_bandwidth(device, plan.copy_bytes)
    report = {**environment(), "copy_bytes_per_second": copy_rate, "models": {}}
    console.print(f"{report.get('gpu', 'CPU')}: a copy moves {copy_rate / 1e9:,.0f} GB/s.")

    for name, settings in plan.models.items():
        config = AutoConfig.for_model(**settings)
        shape = ModelShape.from_config(config)
        backend = choose_backend(engine, device, choose_dtype(engine, device, config), shape)
        attention = [measure_attention(backend, shape, *case) for case in plan.attention_cases]
        console.print(attention_table(name, attention, copy_rate))
        sampling = time_sampling(backend, plan.workload.requests, config.vocab_size)
        times = ", ".join(f"{kind} {seconds * 1e3:.2f} ms" for kind, seconds in sampling.items())
        console.print(f"Drawing {plan.workload.requests} tokens: {times}.")
        torch.cuda.empty_cache()

        jobs = plan.workload.jobs(config.vocab_size, seed=0)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            setup = Setup(folder, plan.options, random_weights=True, time_limit=peer_seconds)
            throughput = compare(systems, setup, [jobs])
        console.print(throughput_table(name, throughput))
        report["models"][name] = {
            "attention": [dataclasses.asdict(result) for result in attention],
            "sampling_seconds": sampling,
            "throughput": [dataclasses.asdict(result) for result in throughput],
        }
        if json_path:
            json_path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def time_sampling(backend: Backend, rows: int, vocab_size: int) -> dict[str, float]:
    logits = torch.randn(rows, vocab_size, device=backend.device)
    draws = {
        "greedy": Draw(0, vocab_size, 1, 0, 0),
        "temperature": Draw(0.7, vocab_size, 1, 0, 0.5),
        "top-k and top-p": Draw(0.7, 50, 0.9, 0, 0.5),
        "top-p alone": Draw(0.7, vocab_size, 0.9, 0, 0.5),
    }
    return {
        kind: time_call(partial(backend.sample, logits, [draw] * rows), backend.device)
        for kind, draw in draws.items()
    }


def attention_table(name: str, results: list[AttentionResult], copy_rate: float) -> Table:
    table = Table(title=f"Attention in the shape of {name}")
    for heading in ("Sequences", "Queries", "Context", "Time", "GB/s", "Of copy", "Time / SDPA's"):
        table.add_column(heading, justify="right")
    for result in results:
        rate, is_decode = result.bytes_per_second, result.queries == 1  # only it is memory-bound
        table.add_row(
            *map(str, (result.sequences, result.queries, result.context)),
            f"{result.seconds * 1e6:,.0f} us",
            f"{rate / 1e9:,.0f}" if is_decode else "",
            f"{rate / copy_rate:.0%}" if is_decode else "",
            f"{result.seconds / result.sdpa_seconds:.2f}x",
        )
    return table


if __name__ == "__main__":
    typer.run(main)
