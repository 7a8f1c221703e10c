"""Timing each system in a process of its own, so that none pays for another's memory or threads."""

import logging
import multiprocessing
import platform
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import transformers

from minipaged.bench.systems import SYSTEMS
from minipaged.bench.workloads import Job
from minipaged_kernels.machine import peak_memory, processor_name, usable_cores


class Run(NamedTuple):
    seconds: float
    peak_memory_bytes: int
    outputs: list[list[int]]


@dataclass(frozen=True)
class Result:
    system: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    seconds: list[float]  # of each repeat
    tokens_per_second: float  # output tokens over the median time
    peak_memory_bytes: int
    equal_to_hf: int | None  # requests with the tokens of HF one at a time, if that ran


def compare(
    systems: list[str],
    model: str,
    options: dict[str, Any],
    jobs: list[Job],
    repeats: int,
    on_run: Callable[[str], None] = lambda system: None,
) -> list[Result]:
    runs: dict[str, list[Run]] = {system: [] for system in systems}
    for _ in range(repeats):
        for system in systems:  # alternating, so that a noisy minute does not hit one alone
            on_run(system)
            runs[system].append(_run_apart(system, model, options, jobs))
    reference = runs["hf"][0].outputs if "hf" in runs else None
    return [_summarise(system, runs[system], jobs, reference) for system in systems]


def run_once(system: str, model: str, options: dict[str, Any], jobs: list[Job]) -> Run:
    with SYSTEMS[system](model, options, jobs) as generate:
        generate([Job(list(range(8)), 4)])  # warm up
        start = time.perf_counter()
        outputs = generate(jobs)
        seconds = time.perf_counter() - start
    # A system that dropped a request would look fast.
    for job, output in zip(jobs, outputs, strict=True):
        if len(output) != job.output_length:
            raise ValueError(f"{system} returned {len(output)} of {job.output_length} tokens.")
    return Run(seconds, peak_memory(), outputs)


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("minipaged", "torch", "transformers", "numba"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:  # run from a checkout
            continue
    return {"processor": processor_name(), "cores": usable_cores(), "versions": versions}


def _run_apart(system: str, *arguments: Any) -> Run:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_quieten) as pool:
        try:
            return pool.submit(run_once, system, *arguments).result()
        except BrokenProcessPool:
            raise ValueError(f"The process of {system} died, perhaps out of memory.") from None


def _quieten() -> None:
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()


def _summarise(
    system: str, runs: list[Run], jobs: list[Job], reference: list[list[int]] | None
) -> Result:
    seconds = [run.seconds for run in runs]
    output_tokens = sum(job.output_length for job in jobs)
    equal = None
    if reference is not None:
        equal = min(sum(map(list.__eq__, run.outputs, reference)) for run in runs)
    return Result(
        system=system,
        requests=len(jobs),
        prompt_tokens=sum(len(job.prompt) for job in jobs),
        output_tokens=output_tokens,
        seconds=seconds,
        tokens_per_second=output_tokens / statistics.median(seconds),
        peak_memory_bytes=max(run.peak_memory_bytes for run in runs),
        equal_to_hf=equal,
    )
