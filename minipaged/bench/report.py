"""What a benchmark says: its results, and the machine that gave them."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from rich.table import Table

from minipaged_kernels.machine import processor_name, usable_cores


@dataclass(frozen=True)
class Result:
    system: str
    requests: int
    prompt_tokens: int
    output_tokens: int  # fewer than asked for if it was cut short
    cut_short: bool
    seconds: list[float]  # of each repeat
    tokens_per_second: float  # the median
    peak_memory_bytes: int | None  # of the process, not of a GPU
    equal_to_hf: int | None  # requests with the tokens of the peer "hf", or else "exact"


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("minipaged", "torch", "transformers", "numba", "triton", "vllm"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    gpu = {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    return {"processor": processor_name(), "cores": usable_cores(), **gpu, "versions": versions}


def throughput_table(name: str, results: list[Result]) -> Table:
    ours = results[0]
    table = Table(
        "System",
        title=f"{name}: {ours.prompt_tokens:,} tokens in, {ours.output_tokens:,} out",
        caption="* cut short" if any(result.cut_short for result in results) else None,
    )
    systems = {result.system for result in results}
    reference = "exact" if "exact" in systems and "hf" not in systems else "HF"
    for heading in ("Tokens/s", "Ours / theirs", "Peak RAM", f"Equal to {reference}"):
        table.add_column(heading, justify="right")
    for result in results:
        rate = result.tokens_per_second
        table.add_row(
            f"{result.system} *" if result.cut_short else result.system,
            f"{rate:,.1f}",
            f"{ours.tokens_per_second / rate:.2f}x" if rate and result is not ours else "",
            f"{result.peak_memory_bytes / 1e9:.2f} GB" if result.peak_memory_bytes else "",
            "" if result.equal_to_hf is None else f"{result.equal_to_hf} of {result.requests}",
        )
    return table
