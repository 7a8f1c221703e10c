"""Flags that several commands share, made from the library's own declarations."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import typer

from minipaged import checks
from minipaged.cli import speculation
from minipaged.config import EngineConfig
from minipaged.sampling.params import SamplingParams

Command = Callable[..., None]
Flags = dict[str, tuple[Any, str]]  # name -> (type, help)

MODEL_HELP = "A Hugging Face name, a folder, a GGUF file, or owner/repo:Q4_K_M."
Model = Annotated[str, typer.Option("--model", "-m", help=MODEL_HELP)]

FORMATS = ("dtype", "kv_cache_dtype", "quantization")  # the options that trade bits for speed
PARSERS = ("tool_call_parser", "reasoning_parser")  # only for commands that split replies

_FLAG_TYPES: dict[Any, Any] = {Any: str, Sequence[str]: list[str]}


def flags_of(options: Any, without: Collection[str] = (), show_defaults: bool = True) -> Flags:
    """A flag for each option of a dataclass that has a help text."""
    flags = {}
    for field in dataclasses.fields(options):
        if (text := field.metadata.get("help")) and field.name not in without:
            if choices := field.metadata["limits"].get("choices"):
                text += f" One of {', '.join(choices)}."
            if show_defaults and field.default:
                text += f" Default: {'on' if field.default is True else field.default}."
            kind = checks.option_type(field)
            flags[field.name] = _FLAG_TYPES.get(kind, kind), text
    return flags


def flag_group(
    name: str, flags: Flags, read: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> Callable[[Command], Command]:
    """Turn a command's parameter `name` into these flags. It receives those given, as a dict."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {flag: arguments.pop(flag) for flag in flags}
            given = {flag: value for flag, value in values.items() if value is not None}
            command(**arguments, **{name: read(given)})

        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.name != name]
        for flag, (kind, description) in flags.items():
            option = typer.Option(
                help=description, rich_help_panel=name.title(), show_default=False
            )
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(
                    flag, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
                )
            )
        wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def engine_flags(*without: str, with_parsers: bool = False) -> Callable[[Command], Command]:
    """Every command needs text, or else sets `skip_tokenizer_init` itself."""
    left_out = {"skip_tokenizer_init", *without}
    if not with_parsers:
        left_out.update(PARSERS)
    flags = flags_of(EngineConfig, left_out) | speculation.FLAGS
    return flag_group("engine", flags, speculation.read_flags)


# Their defaults are those of the model's generation config.
sampling_flags = flag_group("sampling", flags_of(SamplingParams, show_defaults=False))
