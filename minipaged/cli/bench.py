"""`minipaged bench`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from minipaged import checks
from minipaged.bench.workloads import WORKLOADS
from minipaged.cli.options import ENGINE, Model, flag_group
from minipaged.config import DEFAULT_MODEL, EngineConfig

PEERS = ["hf", "hf-padded", "hf-continuous"]


@flag_group("engine", {name: flag for name, flag in ENGINE.items() if name != "tokenizer"})
def bench(
    model: Model = DEFAULT_MODEL,
    workload: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(WORKLOADS)}. May be repeated. Default: all."),
    ] = None,
    against: Annotated[
        bool, typer.Option("--against", help="Also run every peer. They are slow.")
    ] = False,
    peer: Annotated[
        list[str] | None, typer.Option(help=f"Run this peer: {', '.join(PEERS)}. May be repeated.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each; the median counts.")] = 1,
    seed: Annotated[int, typer.Option(help="Chooses the prompts and lengths.")] = 0,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results here too.")
    ] = None,
    *,
    engine: dict[str, Any],
) -> None:
    """Measure output tokens per second and peak memory."""
    for name in workload or ():
        checks.one_of("--workload", name, WORKLOADS)
    for name in peer or ():
        checks.one_of("--peer", name, PEERS)
    if json_path:
        json_path.open("a").close()  # find out now, not after an hour, that it cannot be written
    config = EngineConfig(**engine)
    systems = ["minipaged", *dict.fromkeys(peer or (PEERS if against else []))]

    from minipaged.devices import choose_device

    choose_device(config)  # before Transformers is imported
    from minipaged.assembly import choose_max_model_len
    from minipaged.bench.measure import compare
    from minipaged.bench.report import environment, throughput_table
    from minipaged.bench.systems import Setup
    from minipaged.models.loading import Pretrained

    pretrained = Pretrained.open(model, config.revision, config.trust_remote_code)
    context = choose_max_model_len(config, pretrained)
    report = {"model": model, "options": engine, "seed": seed, **environment(), "workloads": {}}
    for name in dict.fromkeys(workload or WORKLOADS):
        jobs = WORKLOADS[name].jobs(pretrained.config.vocab_size, seed)
        if (longest := max(len(job.prompt) + job.output_length for job in jobs)) > context:
            problem = f"{name} needs a context of {longest:,} tokens; this model has {context:,}."
            if workload:
                raise ValueError(problem)
            print(f"Skipped: {problem}")
            continue
        results = compare(systems, Setup(model, engine), jobs, repeats)
        Console().print(throughput_table(name, results))
        report["workloads"][name] = [dataclasses.asdict(result) for result in results]
        if json_path:  # after each workload, so that an interruption loses little
            json_path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
