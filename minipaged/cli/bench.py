"""`minipaged bench`."""

import dataclasses
import json
import math
import os
import random
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from minipaged import checks
from minipaged.bench.real_text import TEXT_WORKLOADS
from minipaged.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS, Job, Workload
from minipaged.cli.console import printable
from minipaged.cli.options import FORMATS, Flags, engine_flags, flag_group
from minipaged.config import DEFAULT_MODEL, EngineConfig

HF_PEERS = ["hf", "hf-padded", "hf-continuous"]
PEERS = [*HF_PEERS, "openvino", "top-p", "exact"]
OPENVINO: Flags = {
    "openvino_python": (str, "The Python of an environment with openvino-genai."),
    "openvino_model": (str, "The model's folder, exported by optimum-cli."),
    "openvino_settings": (str, "JSON: fields of its SchedulerConfig, and PROPERTIES."),
}
SERVER: Flags = {
    "url": (str, "An OpenAI-compatible server to load, such as http://127.0.0.1:8000."),
    "request_rate": (float, "Requests a second, arriving at random. Default: all at once."),
    "served_model_name": (str, "Default: the first model that the server lists."),
    "api_key": (str, "Default: MINIPAGED_API_KEY."),
}
ANY_VOCABULARY = 256


@flag_group("openvino", OPENVINO)
@flag_group("server", SERVER)
@engine_flags("tokenizer", "seed")
def bench(
    model: Annotated[
        str | None, typer.Option("--model", "-m", help=f"Default: {DEFAULT_MODEL}.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help=f"May be repeated: {', '.join(WORKLOADS)}. Default: the first four. "
            f"For speculation, on real text: {', '.join(TEXT_WORKLOADS)}."
        ),
    ] = None,
    against: Annotated[
        bool, typer.Option("--against", help="Also run the three HF peers. They are slow.")
    ] = False,
    peer: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(PEERS)}, or a server as NAME=URL. May be repeated."),
    ] = None,
    my_engine: Annotated[
        Path | None, typer.Option(help="Also run the course's engine, from this my_engine folder.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each; the median counts.")] = 1,
    seed: Annotated[int, typer.Option(help="Chooses the prompts and lengths.")] = 0,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results here too.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, max=4096, help="How many, if not the workload's own.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="For the real-text workloads.")] = 0,
    *,
    server: dict[str, Any],
    openvino: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Measure output tokens per second and peak memory, or load a server with --url."""
    for name in workload or ():
        checks.one_of("--workload", name, [*WORKLOADS, *TEXT_WORKLOADS])
    for name in peer or ():
        if "=" not in name:
            checks.one_of("--peer", name, PEERS)
    if "openvino" in (peer or ()) and not openvino.keys() >= {"openvino_python", "openvino_model"}:
        raise ValueError("--peer openvino needs --openvino-python and --openvino-model.")
    if my_engine:
        my_engine, peer = my_engine.absolute(), [*(peer or ()), "my-engine"]
        if my_engine.name != "my_engine" or not (my_engine / "assembly.py").is_file():
            raise ValueError(f"{my_engine} is not a folder `my_engine` that the course wrote.")
    if json_path:
        json_path.open("a").close()  # find out now, not after an hour, that it cannot be written
    if texts := {name: TEXT_WORKLOADS[name] for name in workload or () if name in TEXT_WORKLOADS}:
        urls = dict(name.split("=", 1) for name in peer or () if "=" in name)
        if set(workload or ()) - set(texts) or len(urls) < len(peer or ()) or against or server:
            raise ValueError("Real text goes without other workloads, and with peers as NAME=URL.")
        if engine.get("speculative_config", {}) is None:
            raise ValueError("Real text runs with speculation and without: drop --no-speculation.")
        texts = {name: prompts[:requests] for name, prompts in texts.items()}
        sampling = temperature, seed
        return _real_text(texts, model or DEFAULT_MODEL, engine, urls, sampling, repeats, json_path)
    if temperature:
        raise ValueError(f"--temperature is for {' and '.join(TEXT_WORKLOADS)}.")
    workloads = {
        name: WORKLOADS[name]._replace(requests=requests or WORKLOADS[name].requests)
        for name in workload or (["mixed"] if server else DEFAULT_WORKLOADS)
    }
    if server:
        if "url" not in server or against or peer or engine:
            raise ValueError("Give --url with the server flags, and without peers or engine flags.")
        return _load_server(workloads, model, repeats, seed, json_path, **server)
    model, config = model or DEFAULT_MODEL, EngineConfig(**engine)
    peers = (HF_PEERS if against else []) + (peer or [])
    systems = ["minipaged", *dict.fromkeys(peers)]  # each once, in order

    from minipaged.runner.devices import choose_device

    device = choose_device(config)  # before Transformers is imported
    from minipaged.api.assembly import choose_max_model_len
    from minipaged.bench.limit import describe_limit, has_a_limit, speed_limit
    from minipaged.bench.measure import compare
    from minipaged.bench.report import environment, throughput_table
    from minipaged.bench.systems import Setup
    from minipaged.loading.pretrained import Pretrained

    pretrained = Pretrained.open(
        model, config.revision, config.trust_remote_code, config.model_impl
    )
    context = choose_max_model_len(config, pretrained)
    openvino = {name.removeprefix("openvino_"): value for name, value in openvino.items()}
    holder = str(my_engine.parent) if my_engine else ""
    setup = Setup(model, engine, openvino=openvino, my_engine=holder)
    is_exact = {getattr(config, name) for name in FORMATS} <= {"auto", "float32", None}
    report = {"model": model, "options": engine, "seed": seed, **environment()}
    report |= {"workloads": {}, "limits": {}}
    for name, each in workloads.items():
        jobs = each.jobs(pretrained.config.vocab_size, seed)
        if (longest := max(len(job.prompt) + job.output_length for job in jobs)) > context:
            problem = f"{name} needs a context of {longest:,} tokens; this model has {context:,}."
            if workload:
                raise ValueError(problem)
            print(f"Skipped: {problem}")
            continue
        rounds = [each.jobs(pretrained.config.vocab_size, seed, n) for n in range(repeats)]
        results = compare(systems, setup, rounds)
        Console().print(throughput_table(name, results))
        if device.type == "cpu" and is_exact and has_a_limit(pretrained):  # it assumes float32
            limit = report["limits"][name] = speed_limit(pretrained.config, jobs)
            print(describe_limit(limit, results[0].tokens_per_second))
        report["workloads"][name] = [dataclasses.asdict(result) for result in results]
        if json_path:  # after each workload, so that an interruption loses little
            json_path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def _real_text(
    texts: dict[str, list[str]],
    model: str,
    engine: dict[str, Any],
    urls: dict[str, str],
    sampling: tuple[float, int],
    repeats: int,
    json_path: Path | None,
) -> None:
    from minipaged.bench.report import environment
    from minipaged.bench.speculation import Comparison, text_table

    comparison = Comparison(model, engine, urls, *sampling)
    report = {"model": model, "options": engine, **comparison.sampling, **environment()}
    for name, prompts in texts.items():
        result = comparison.run(prompts, repeats)
        Console().print(text_table(name, result))
        report.setdefault("workloads", {})[name] = dataclasses.asdict(result)
        if json_path:
            json_path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def _load_server(
    workloads: dict[str, Workload],
    model: str | None,
    repeats: int,
    seed: int,
    json_path: Path | None,
    url: str,
    request_rate: float = math.inf,
    served_model_name: str | None = None,
    api_key: str | None = None,
) -> None:
    from minipaged.bench.url import Server

    rate = None if request_rate == math.inf else checks.number("--request-rate", request_rate, 1e-3)
    server = Server(url, api_key or os.environ.get("MINIPAGED_API_KEY"), served_model_name)
    vocab_size = ANY_VOCABULARY
    if model:
        from minipaged.loading.layout import read_vocab_size

        vocab_size = read_vocab_size(model) or vocab_size
    if (warm_up := server.stream(Job(list(range(8)), 4))).status != 200:
        raise ValueError(f"{url} did not answer a first request: {warm_up.text}")
    report: dict[str, list[Any]] = {name: [] for name in workloads}
    for name, workload in workloads.items():
        for _ in range(repeats):  # never the same ids twice, as its cache cannot be cleared
            result = server.load(
                workload.jobs(vocab_size, seed, random.getrandbits(64)), rate, seed
            )
            print(printable(f"{name}: {result}\n"))
            report[name].append(dataclasses.asdict(result))
    if json_path:
        whole = {"model": server.model, "request_rate": rate, "seed": seed, "workloads": report}
        json_path.write_text(json.dumps(whole, indent=2) + "\n", encoding="utf-8")
    if any(run["failed"] for runs in report.values() for run in runs):
        raise typer.Exit(1)
