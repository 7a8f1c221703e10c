"""`minipaged plan`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from minipaged.config import EngineConfig


def plan(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    memory: Annotated[str, typer.Option(help="For weights and K/V, such as 24GB or 512MiB.")],
    prompt_tokens: Annotated[int, typer.Option(min=1, help="In a typical prompt.")] = 161,
    output_tokens: Annotated[int, typer.Option(min=1, help="In a typical answer.")] = 338,
    max_model_len: Annotated[int | None, typer.Option(help="Default: the model's context.")] = None,
    block_size: Annotated[int, typer.Option(help="Tokens in a block.")] = 16,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
) -> None:
    """Estimate how many users fit in memory at once. Fetches only the model's config."""
    options = EngineConfig(max_model_len=max_model_len, block_size=block_size)
    import torch

    from minipaged.assembly import choose_max_model_len
    from minipaged.models.loading import Pretrained
    from minipaged.models.support import count_parameters
    from minipaged.plan import capacity, parse_size

    size, typical = parse_size(memory), prompt_tokens + output_tokens
    pretrained = Pretrained.open(model, revision, trust_remote_code=False)
    config, context = pretrained.config, choose_max_model_len(options, pretrained)
    if typical > context:
        raise ValueError(
            f"--prompt-tokens and --output-tokens add up to {typical:,}, "
            f"more than the context of {context:,}."
        )
    stored = config.dtype or torch.float32
    parameters = count_parameters(config)
    weight_bytes = parameters * stored.itemsize
    gpu, cpu = (
        capacity(config, size, weight_bytes, kv_dtype, context, typical, block_size)
        for kv_dtype in (stored, torch.float32)
    )
    table = Table("")
    table.add_column("GPU", justify="right")
    table.add_column("CPU", justify="right")
    table.add_row(f"Weights ({parameters / 1e6:,.0f}M)", *[f"{weight_bytes / 1e9:,.2f} GB"] * 2)
    for label, field in {
        "KV bytes per token": "kv_bytes_per_token",
        "Tokens that fit": "slots",
        f"Users, each reserving {context:,} tokens": "users_reserving",
        f"Users, paged, at {prompt_tokens:,} + {output_tokens:,} tokens": "users_paged",
    }.items():
        table.add_row(label, *(f"{getattr(each, field):,}" for each in (gpu, cpu)))
    Console().print(table)
    if weight_bytes >= size:
        print(f"The weights alone do not fit in {memory}.")
    print("An estimate of memory, not of speed. Leave 1 to 2 GB more for activations and Python.")
