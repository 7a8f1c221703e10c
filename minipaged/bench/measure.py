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

from minipaged.bench import outside
from minipaged.bench.report import Result
from minipaged.bench.systems import SYSTEMS, Setup
from minipaged.bench.workloads import Job
from minipaged.loading.pretrained import Pretrained
from minipaged.runner.devices import FallbackWarning
from minipaged.text.detokenizer import BROKEN, decode
from minipaged.text.tokenizer_files import own_tokenizer
from minipaged_kernels.machine import peak_memory

REFERENCE = "hf"


class Run(NamedTuple):
    seconds: float
    peak_memory_bytes: int | None
    outputs: list[list[int]]

    @property
    def output_tokens(self) -> int:
        return sum(map(len, self.outputs))


def compare(systems: list[str], setup: Setup, rounds: list[list[Job]]) -> list[Result]:
    """A system is a name, or NAME=URL. Rounds differ in their ids, as a server keeps its cache."""
    runs: dict[str, list[Run]] = {system: [] for system in systems}
    for jobs in rounds:
        for system in systems:  # alternating, so that a noisy minute does not hit one alone
            # The reference is slow, so it runs once unless it is the only peer.
            if system != REFERENCE or not runs[system] or len(systems) == 2:
                print(f"Running {system}...", file=sys.stderr, flush=True)
                runs[system].append(_run_apart(system, setup, jobs))
    reference = next((runs[name][0].outputs for name in (REFERENCE, "exact") if name in runs), None)
    return [_summarise(system, runs[system], setup, rounds[0], reference) for system in systems]


def run_once(system: str, setup: Setup, jobs: list[Job]) -> Run:
    if system in SYSTEMS:
        opened = SYSTEMS[system](setup, jobs)
    elif system == "openvino":
        opened = outside.openvino(setup, jobs)
    else:
        opened = outside.server(system.partition("=")[2])
    with opened as generate:
        generate([Job(list(range(8)), 4)], math.inf)  # warm up
        start = time.perf_counter()
        outputs = generate(jobs, start + setup.time_limit)
        seconds = time.perf_counter() - start
    # A system that dropped a request would look fast.
    for job, output in zip(jobs, outputs, strict=True):
        if len(output) != job.output_length and seconds < setup.time_limit:
            raise ValueError(f"{system} returned {len(output)} of {job.output_length} tokens.")
    is_one_process = system in SYSTEMS and setup.options.get("tensor_parallel_size", 1) == 1
    return Run(seconds, peak_memory() if is_one_process else None, outputs)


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
    system: str, runs: list[Run], setup: Setup, jobs: list[Job], reference: list[list[int]] | None
) -> Result:
    output_tokens = min(run.output_tokens for run in runs)
    is_greedy = system != "top-p"
    equal = _count_equal(runs[0].outputs, reference, setup) if reference and is_greedy else None
    return Result(
        system=system.partition("=")[0],
        requests=len(jobs),
        prompt_tokens=sum(len(job.prompt) for job in jobs),
        output_tokens=output_tokens,
        cut_short=output_tokens < sum(job.output_length for job in jobs),
        seconds=[run.seconds for run in runs],
        tokens_per_second=statistics.median(run.output_tokens / run.seconds for run in runs),
        peak_memory_bytes=max(run.peak_memory_bytes or 0 for run in runs) or None,
        equal_to_hf=equal,
    )


def _count_equal(outputs: list[list[int]], reference: list[list[int]], setup: Setup) -> int:
    if not isinstance(outputs[0], outside.TextAnswer):
        return sum(a == b for a, b in zip(outputs, reference, strict=True))
    # A server gives only text, and servers differ in what they make of half a character.
    pretrained = Pretrained.open(setup.model, setup.options.get("revision"), False)
    tokenizer = own_tokenizer(pretrained, None, False)
    ours = [getattr(output, "text", "").replace(BROKEN, "") for output in outputs]
    theirs = [decode(tokenizer, ids, True).replace(BROKEN, "") for ids in reference]
    return sum(a == b for a, b in zip(ours, theirs, strict=True))
