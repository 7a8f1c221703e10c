"""`minipaged plan`: how many users fit in a given memory, from a model's config alone."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from minipaged import checks
from minipaged.cli.options import FORMATS, MODEL_HELP, flag_group, flags_of
from minipaged.config import EngineConfig
from minipaged.sequence import blocks_for

if TYPE_CHECKING:
    from minipaged.runner.placement import Placement


@flag_group("formats", {name: flags_of(EngineConfig)[name] for name in FORMATS})
def plan(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    memory: Annotated[str, typer.Option(help="For weights and K/V, such as 24GB or 512MiB.")],
    prompt_tokens: Annotated[int, typer.Option(min=1, help="In a typical prompt.")] = 161,
    output_tokens: Annotated[int, typer.Option(min=1, help="In a typical answer.")] = 338,
    max_model_len: Annotated[int | None, typer.Option(help="Default: the model's context.")] = None,
    block_size: Annotated[int, typer.Option(help="Tokens in a block.")] = 16,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    *,
    formats: dict[str, Any],
) -> None:
    """Estimate how many users fit in memory at once.

    Fetches only the model's config, a GGUF file's header, or an adapter.
    """
    options = EngineConfig(max_model_len=max_model_len, block_size=block_size, **formats)
    import torch

    from minipaged.api.assembly import choose_max_model_len
    from minipaged.loading.footprint import loaded_bytes
    from minipaged.loading.pretrained import Pretrained
    from minipaged.models.bridge.support import count_parameters
    from minipaged.runner.devices import choose_kv_dtype, keeps_quantized
    from minipaged.runner.placement import place_layers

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
        widens, keeps = device != "cpu", keeps_quantized(options, torch.device(device), pretrained)
        weight_bytes = round(loaded_bytes(pretrained, parameters, dtype, widens, quantized, keeps))
        kv_dtype = choose_kv_dtype(options, torch.device(device), dtype, keeps)
        placement = place_layers(pretrained.shape, kv_dtype, block_size, context, token_budget=1)
        return capacity(placement, size, weight_bytes, context, typical)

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
        "Windows and states, bytes per user": "bytes_per_user",
        "Tokens that fit": "slots",
        f"Users, each reserving {context:,} tokens": "users_reserving",
        f"Users, paged, at {prompt_tokens:,} + {output_tokens:,} tokens": "users_paged",
    }.items():
        values = [getattr(each, field) for each in columns.values()]
        if None not in values:
            table.add_row(label, *(f"{value:,}" for value in values))
    Console().print(table)
    if all(each.weight_bytes >= size for each in columns.values()):
        print(f"The weights alone do not fit in {memory}.")
    print("An estimate of memory, not of speed. Leave 1 to 2 GB more for activations and Python.")


@dataclass(frozen=True)
class Capacity:
    weight_bytes: int
    kv_bytes_per_token: int  # in the layers that keep every token
    bytes_per_user: int | None  # in the other layers, if there are any, at the most
    slots: int | None  # tokens that fit beside the weights, if they all cost the same
    users_reserving: int  # each sets aside what a whole context needs
    users_paged: int  # each holds the blocks of a typical request at its longest


def capacity(
    placement: "Placement", memory: int, weight_bytes: int, context: int, typical_length: int
) -> Capacity:
    layout, block_bytes, _ = placement
    left, full_groups = max(0, memory - weight_bytes), layout.windows.count(None)
    per_token = full_groups * block_bytes // layout.block_size
    reserved, typical = (layout.blocks_needed(n) * block_bytes for n in (context, typical_length))
    if not layout.is_hybrid:
        slots = left // per_token
        return Capacity(weight_bytes, per_token, None, slots, slots // context, left // typical)
    per_user = reserved - full_groups * blocks_for(context, layout.block_size) * block_bytes
    return Capacity(weight_bytes, per_token, per_user, None, left // reserved, left // typical)


def parse_size(text: str) -> int:
    """Bytes, from "24GB" (powers of 1,000) or "24GiB" (powers of 1,024)."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt])(i?)b?", text.strip().lower())
    if not match or not float(match[1]):
        checks.reject("--memory", "a size such as 24GB or 512MiB", text)
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = {"k": 1, "m": 2, "g": 3, "t": 4}[prefix]
    return int(float(number) * base**power)
