"""`minipaged generate` and `minipaged chat`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minipaged.batch.framing import Framing
from minipaged.batch.identity import Flags
from minipaged.batch.openai_entries import check_openai_entries
from minipaged.batch.prompts import PromptFile
from minipaged.cli.options import MODEL_HELP, Model, engine_flags, sampling_flags
from minipaged.cli.speculation import open_description, with_default_speculation
from minipaged.config import DEFAULT_MODEL
from minipaged.sampling.params import SamplingParams, with_implied_settings

if TYPE_CHECKING:
    from minipaged.api.llm import LLM

MaxTokens = Annotated[int, typer.Option(help="The most new tokens in an answer.")]
System = Annotated[str | None, typer.Option(help="The system prompt of a chat.")]


@engine_flags("seed", with_parsers=True)  # --seed is the sampling flag
@sampling_flags
def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(help="One prompt, or several to run together.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help=MODEL_HELP, show_default=DEFAULT_MODEL),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            help="The most new tokens in an answer. Default: 128, but a chat or a schema's answer "
            "runs to its end."
        ),
    ] = None,
    as_chat: Annotated[
        bool, typer.Option("--chat", help="Send each prompt as a message. --system implies it.")
    ] = False,
    system: System = None,
    template: Annotated[
        str | None,
        typer.Option(help="Make each prompt from a row's {column}s, or from its {prompt}."),
    ] = None,
    json_schema: Annotated[
        Path | None, typer.Option(help="A file with the JSON schema that each answer must follow.")
    ] = None,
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
    """Answer prompts, or every entry of a file. Exits with 1 if any got no usable answer."""
    sampling |= _length_flag(max_tokens)
    SamplingParams(**sampling)  # a bad flag should not cost a download
    framing, name = Framing(as_chat, system, template, json_schema), model or DEFAULT_MODEL
    if input_path and output_path and not prompts:
        from minipaged.batch.results import first_record

        # A job in format 1 began without some of these checks, and its input cannot be rearranged.
        is_settled = first_record(output_path).get("format") == 1
        file = PromptFile(input_path, encoding, input_format, column, framing.template, is_settled)
        if file.kind == "json" and not framing.template and not is_settled:
            check_openai_entries(file, name, model is not None, framing.flags)
        from minipaged.cli.generate_file import generate_file

        flags = Flags(name, file.kind, sampling, framing.flags, engine)
        are_all_answered = generate_file(file, output_path, framing, flags)
    elif not prompts or input_path or output_path or encoding or input_format or column:
        raise ValueError("Give prompts, or else both --input and --output.")
    else:
        are_all_answered = _generate_prompts(prompts, framing, name, engine, sampling)
    if not are_all_answered:
        raise typer.Exit(1)


def _generate_prompts(
    prompts: list[str],
    framing: Framing,
    model: str,
    engine: dict[str, Any],
    sampling: dict[str, Any],
) -> bool:
    if framing.template:
        framing.template.require_columns(["prompt"], "the command line")
    llm, params = load(model, engine, sampling)
    from minipaged.batch.questions import QuestionReader
    from minipaged.cli.answers import print_answers, stream_answer

    reader = QuestionReader(llm.engine.validator, sampling, framing)
    read = reader.from_row if framing.template else reader.from_entry
    questions = [read({"prompt": prompt}) for prompt in prompts]
    # A schema's answer is held back until it is known to be valid.
    if len(questions) > 1 or params.n > 1 or framing.constraint:
        return print_answers(llm, questions)
    return stream_answer(llm, questions[0]) is not None


@engine_flags("seed")  # --seed is the sampling flag
@sampling_flags
def chat(
    model: Model = DEFAULT_MODEL,
    system: System = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(help="The most new tokens in an answer. Default: the whole turn."),
    ] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Talk to a chat model."""
    sampling |= _length_flag(max_tokens)
    if SamplingParams(**sampling).n > 1:  # a bad flag should not cost a download
        raise ValueError("A chat has one answer a turn. For several, use generate --chat.")
    description = open_description(model, engine)
    llm, _ = load(description, with_default_speculation(description, engine), sampling)
    if not llm.get_tokenizer().chat_template:
        raise ValueError(f"{model!r} has no chat template. Use `minipaged generate`.")
    from minipaged.batch.questions import QuestionReader
    from minipaged.cli.answers import stream_answer

    reader = QuestionReader(llm.engine.validator, sampling, Framing(True, system or None))
    print("/clear starts again, /exit leaves, Ctrl-C cuts an answer short.", file=sys.stderr)
    history: list[dict[str, Any]] = []
    while (line := _ask()) != "/exit":
        if line == "/clear":
            history = []
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = stream_answer(llm, reader.from_entry({"messages": asked}))
                if answer is not None:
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
    return llm, dataclasses.replace(defaults, **with_implied_settings(defaults, sampling))


def _ask() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def _length_flag(max_tokens: int | None) -> dict[str, int]:
    return {} if max_tokens is None else {"max_tokens": max_tokens}
