"""`minipaged generate` and `minipaged chat`."""

import dataclasses
import os
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minipaged.cli.console import printable
from minipaged.cli.options import FORMATS, PARSERS, Model, engine_flags, sampling_flags
from minipaged.cli.speculation import open_description, with_default_speculation
from minipaged.config import DEFAULT_MODEL, EngineConfig
from minipaged.sampling.params import SamplingParams, with_implied_temperature

if TYPE_CHECKING:
    from minipaged.api.llm import LLM
    from minipaged.batch.prompts import PromptFile

MaxTokens = Annotated[int, typer.Option(help="The most new tokens in an answer.")]


@engine_flags("seed", with_parsers=True)  # --seed is the sampling flag
@sampling_flags
def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="One prompt, or several to run together.")
    ] = None,
    model: Model = DEFAULT_MODEL,
    max_tokens: MaxTokens = 128,
    input_path: Annotated[
        Path | None,
        typer.Option("--input", "-i", help="Prompts as text, JSON Lines, JSON, CSV or TSV."),
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--output", "-o", help="Its results, as .jsonl. A rerun resumes.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The input's, if it is not UTF-8 or UTF-16.")
    ] = None,
    input_format: Annotated[
        str | None,
        typer.Option("--format", help="text, jsonl, json, csv or tsv. Default: by its suffix."),
    ] = None,
    column: Annotated[
        str | None, typer.Option(help="A table's column of prompts. Default: prompt.")
    ] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue a text, or every line of a file. Exits with 1 if any line was bad."""
    sampling |= {"max_tokens": max_tokens}
    if input_path and output_path and not prompts:
        from minipaged.batch.prompts import PromptFile

        file = PromptFile(input_path, encoding, input_format, column)
        return _generate_file(file, output_path, model, engine, sampling)
    if not prompts or input_path or output_path or encoding or input_format or column:
        raise ValueError("Give prompts, or else both --input and --output.")
    llm, params = load(model, engine, sampling)
    if len(prompts) == 1 and params.n == 1:
        pieces = llm.stream(prompts[0], params)
        print(printable(prompts[0]), end="")
        _show(pieces)
    else:
        results = llm.generate(prompts, params, use_tqdm=sys.stderr.isatty())
        print("\n\n".join(printable(f"{r.prompt}{o.text}") for r in results for o in r.outputs))


def _generate_file(
    prompts: "PromptFile",
    output_path: Path,
    model: str,
    engine: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    from minipaged.batch.results import ResultFile

    # What a rerun must keep. The pool and the device may change, to get past a crash.
    name = os.path.realpath(model) if os.path.isdir(model) else model
    settings = {"model": name, **sampling}
    settings |= {name: engine.get(name) for name in ("revision", "tokenizer")}
    settings |= {name: engine[name] for name in PARSERS if name in engine}
    config = EngineConfig(**engine)
    options = {name: getattr(config, name) for name in (*FORMATS, "max_model_len")}
    with closing(ResultFile(output_path, prompts, settings, options)) as results:
        num_bad, num_before = 0, sum(results.is_done)
        if num_before < results.num_prompts:
            llm, _ = load(model, engine, sampling)
            from minipaged.batch.jobs import JobReader
            from minipaged.batch.run import run_batch

            reader = JobReader(llm.engine.validator, model, sampling, prompts.kind == "text")
            num_bad = run_batch(llm.engine, prompts, results, reader)
    earlier = f", {num_before:,} of them from an earlier run" if num_before else ""
    print(f"{output_path} holds {results.num_prompts - num_bad:,} results{earlier}.")
    if num_bad:
        advice = "Mend them in place and run again."
        print(f"Bad {prompts.entry}s: {num_bad:,}. {advice}", file=sys.stderr)
        raise typer.Exit(1)


@engine_flags("seed")  # --seed is the sampling flag
@sampling_flags
def chat(
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: MaxTokens = 512,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk to a chat model."""
    sampling |= {"max_tokens": max_tokens}
    SamplingParams(**sampling)  # a bad flag should not cost a download
    description = open_description(model, engine)
    llm, params = load(description, with_default_speculation(description, engine), sampling)
    if not llm.get_tokenizer().chat_template:
        raise ValueError(f"{model!r} has no chat template. Use `minipaged generate`.")
    print("/clear starts again, /exit leaves, Ctrl-C cuts an answer short.", file=sys.stderr)
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    while (line := _ask()) != "/exit":
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _show(llm.stream(asked, params))
                history = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                print("\n(interrupted; this turn is forgotten)")
            except ValueError as error:  # too long, most likely: the conversation so far is kept
                print(f"error: {error} Or start again with /clear.", file=sys.stderr)


def load(
    model: Any, engine: dict[str, Any], sampling: dict[str, Any]
) -> tuple["LLM", SamplingParams]:
    SamplingParams(**sampling)  # a bad flag should not cost a model load
    from minipaged.api.llm import LLM

    llm = LLM(model, **engine)
    defaults = llm.get_default_sampling_params()
    return llm, dataclasses.replace(defaults, **with_implied_temperature(defaults, sampling))


def _ask() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def _show(pieces: Generator[str, None, None]) -> str:
    text = ""
    with closing(pieces):
        for piece in pieces:
            print(printable(piece), end="", flush=True)
            text += piece
    print()
    return text
