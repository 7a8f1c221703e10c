"""Timing each system in a process of its own, so that none pays for another's memory or threads."""

import logging
import math
import multiprocessing
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import transformers

from minipaged.bench.report import Result
from minipaged.bench.systems import SYSTEMS, Setup
from minipaged.bench.workloads import Job
from minipaged.devices import FallbackWarning
from minipaged_kernels.machine import peak_memory


class Run(NamedTuple):
    seconds: float
    peak_memory_bytes: int
    outputs: list[list[int]]

    @property
    def output_tokens(self) -> int:
        return sum(map(len, self.outputs))


def compare(systems: list[str], setup: Setup, jobs: list[Job], repeats: int) -> list[Result]:
    runs: dict[str, list[Run]] = {system: [] for system in systems}
    for _ in range(repeats):
        for system in systems:  # alternating, so that a noisy minute does not hit one alone
            print(f"Running {system}...", file=sys.stderr, flush=True)
            runs[system].append(_run_apart(system, setup, jobs))
    reference = runs["hf"][0].outputs if "hf" in runs else None
    return [_summarise(system, runs[system], jobs, reference) for system in systems]


def run_once(system: str, setup: Setup, jobs: list[Job]) -> Run:
    with SYSTEMS[system](setup, jobs) as generate:
        generate([Job(list(range(8)), 4)], math.inf)  # warm up
        start = time.perf_counter()
        outputs = generate(jobs, start + setup.time_limit)
        seconds = time.perf_counter() - start
    # A system that dropped a request would look fast.
    for job, output in zip(jobs, outputs, strict=True):
        if len(output) != job.output_length and seconds < setup.time_limit:
            raise ValueError(f"{system} returned {len(output)} of {job.output_length} tokens.")
    return Run(seconds, peak_memory(), outputs)


def _run_apart(system: str, setup: Setup, jobs: list[Job]) -> Run:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_prepare_process) as pool:
        try:
            return pool.submit(run_once, system, setup, jobs).result()
        except BrokenProcessPool:
            raise ValueError(f"The process of {system} died, perhaps out of memory.") from None
        except FallbackWarning as warning:
            raise ValueError(f"A fallback is not worth measuring. {warning}") from None


def _prepare_process() -> None:
    warnings.simplefilter("error", FallbackWarning)
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()


def _summarise(
    system: str, runs: list[Run], jobs: list[Job], reference: list[list[int]] | None
) -> Result:
    output_tokens = min(run.output_tokens for run in runs)
    equal = None
    if reference is not None:
        equal = min(sum(map(list.__eq__, run.outputs, reference)) for run in runs)
    return Result(
        system=system,
        requests=len(jobs),
        prompt_tokens=sum(len(job.prompt) for job in jobs),
        output_tokens=output_tokens,
        cut_short=output_tokens < sum(job.output_length for job in jobs),
        seconds=[run.seconds for run in runs],
        tokens_per_second=statistics.median(run.output_tokens / run.seconds for run in runs),
        peak_memory_bytes=max(run.peak_memory_bytes for run in runs),
        equal_to_hf=equal,
    )
