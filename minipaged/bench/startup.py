"""The time from a fresh process to its first token: `python -m minipaged.bench.startup`."""

import json
import os
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil
import typer

from minipaged.bench.processes import replica
from minipaged.bench.url import open_url
from minipaged.config import DEFAULT_MODEL

_LLM = """
from minipaged import LLM, SamplingParams
llm, params = LLM(model, device="cpu"), SamplingParams(temperature=0, max_tokens=1)
"""
_TOKENIZER = """
from transformers import AutoConfig, AutoTokenizer
config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
"""
_TRANSFORMERS = """
from transformers import AutoModelForCausalLM
loaded = AutoModelForCausalLM.from_pretrained(model, config=config, dtype="float32")
loaded.generate(**tokenizer("Hi", return_tensors="pt"), max_new_tokens=1, do_sample=False)
"""
PROGRAMS = {
    "LLM.generate": _LLM + 'llm.generate("Hi", params, use_tqdm=False)',
    "LLM.chat": _LLM + 'llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)',
    "Transformers": _TOKENIZER + _TRANSFORMERS,
    "its config and tokenizer alone": _TOKENIZER,
    "import torch alone": "import torch",
}


class Seconds(NamedTuple):
    processor: float  # of all threads, in user and system mode
    wall: float


def time_program(program: str, model: str) -> Seconds:
    """The process is not timed while it exits."""
    report = "print(time.process_time(), time.time(), flush=True); os._exit(0)"
    script = f"import os, sys, time\nmodel = sys.argv[1]\n{program}\n{report}"
    start = time.time()
    run = subprocess.run([sys.executable, "-c", script, model], capture_output=True, text=True)
    if run.returncode:
        raise ValueError(f"A program failed: {run.stderr[-1000:]}")
    processor, end = map(float, run.stdout.split()[-2:])
    return Seconds(processor, end - start)


def time_server(model: str) -> Seconds:
    body = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
    start = time.time()
    with replica(
        model, "--device", "cpu", MINIPAGED_API_KEY=(key := os.urandom(8).hex())
    ) as server:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        request = urllib.request.Request(f"{server.url}/v1/completions", body, headers)
        with open_url(request, timeout=60) as response:
            response.read()
        times = psutil.Process(server.process.pid).cpu_times()
        return Seconds(times.user + times.system, time.time() - start)


def main(model: str = DEFAULT_MODEL, repeats: int = 5) -> None:
    cases: dict[str, Callable[[str], Seconds]] = {"minipaged serve": time_server}
    cases |= {name: partial(time_program, program) for name, program in PROGRAMS.items()}
    time_server(model)  # it downloads the model and compiles the kernels, if need be
    # They take turns, so that a change in the machine's speed hits all.
    rounds = [{name: run(model) for name, run in cases.items()} for _ in range(repeats)]
    print(f"Seconds from a fresh process to the first token, medians of {repeats}:")
    print(f"{'':<32}{'processor':>10}{'wall':>8}")
    for name in cases:
        processor, wall = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        print(f"{name:<32}{processor:>10.2f}{wall:>8.2f}")


if __name__ == "__main__":
    typer.run(main)
