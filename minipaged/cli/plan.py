"""`minipaged plan`: how many users fit in a given memory, from a model's config alone."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from minipaged import checks
from minipaged.cli.options import FORMATS, flag_group, flags_of
from minipaged.config import EngineConfig
from minipaged.sequence import blocks_for

if TYPE_CHECKING:
    import torch


@flag_group("formats", {name: flags_of(EngineConfig)[name] for name in FORMATS})
def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    memory: Annotated[str, typer.Option(help="For weights and K/V, such as 24GB or 512MiB.")],
    prompt_tokens: Annotated[int, typer.Option(min=1, help="In a typical prompt.")] = 161,
    output_tokens: Annotated[int, typer.Option(min=1, help="In a typical answer.")] = 338,
    max_model_len: Annotated[int | None, typer.Option(help="Default: the model's context.")] = None,
    block_size: Annotated[int, typer.Option(help="Tokens in a block.")] = 16,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    *,
    formats: dict[str, Any],
) -> None:
    """Estimate how many users fit in memory at once. Fetches the model's config, or an adapter."""
    options = EngineConfig(max_model_len=max_model_len, block_size=block_size, **formats)
    import torch

    from minipaged.api.assembly import choose_max_model_len
    from minipaged.loading.footprint import loaded_bytes
    from minipaged.loading.pretrained import Pretrained
    from minipaged.models.bridge.support import count_parameters
    from minipaged.runner.devices import choose_kv_dtype

    size, typical = parse_size(memory), prompt_tokens + output_tokens
    pretrained = Pretrained.open(model, revision, trust_remote_code=False)
    config, context = pretrained.config, choose_max_model_len(options, pretrained)
    if typical > context:
        raise ValueError(
            f"--prompt-tokens and --output-tokens add up to {typical:,}, "
            f"more than the context of {context:,}."
        )
    parameters, quantized = count_parameters(config), bool(options.quantization)

    def on(device: str, default: torch.dtype) -> Capacity:
        dtype = default if options.dtype == "auto" else getattr(torch, options.dtype)
        widens = device != "cpu"
        weight_bytes = round(loaded_bytes(pretrained, parameters, dtype, widens, quantized))
        kv_dtype = choose_kv_dtype(options, torch.device(device), dtype)
        return capacity(config, size, weight_bytes, kv_dtype, context, typical, block_size)

    columns = {"GPU": on("cuda", pretrained.stored_dtype), "CPU": on("cpu", torch.float32)}
    if quantized:  # it has no GPU kernels
        del columns["GPU"]
    table = Table("")
    for name in columns:
        table.add_column(name, justify="right")
    weights = [f"{each.weight_bytes / 1e9:,.2f} GB" for each in columns.values()]
    table.add_row(f"Weights ({parameters / 1e6:,.0f}M)", *weights)
    for label, field in {
        "KV bytes per token": "kv_bytes_per_token",
        "Tokens that fit": "slots",
        f"Users, each reserving {context:,} tokens": "users_reserving",
        f"Users, paged, at {prompt_tokens:,} + {output_tokens:,} tokens": "users_paged",
    }.items():
        table.add_row(label, *(f"{getattr(each, field):,}" for each in columns.values()))
    Console().print(table)
    if all(each.weight_bytes >= size for each in columns.values()):
        print(f"The weights alone do not fit in {memory}.")
    print("An estimate of memory, not of speed. Leave 1 to 2 GB more for activations and Python.")


@dataclass(frozen=True)
class Capacity:
    weight_bytes: int
    kv_bytes_per_token: int
    slots: int  # tokens that fit beside the weights
    users_reserving: int  # each sets a whole context aside
    users_paged: int  # each holds the blocks of a typical request at its longest


def capacity(
    config: Any,
    memory: int,
    weight_bytes: int,
    kv_dtype: "torch.dtype",
    context: int,
    typical_length: int,
    block_size: int,
) -> Capacity:
    from minipaged.models.base import ModelShape

    per_token = ModelShape.from_config(config).kv_bytes_per_token(kv_dtype)
    slots = max(0, memory - weight_bytes) // per_token
    blocks_each = blocks_for(typical_length, block_size)
    paged = slots // block_size // blocks_each
    return Capacity(weight_bytes, per_token, slots, slots // context, paged)


def parse_size(text: str) -> int:
    """Bytes, from "24GB" (powers of 1,000) or "24GiB" (powers of 1,024)."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt])(i?)b?", text.strip().lower())
    if not match or not float(match[1]):
        checks.reject("--memory", "a size such as 24GB or 512MiB", text)
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = {"k": 1, "m": 2, "g": 3, "t": 4}[prefix]
    return int(float(number) * base**power)
