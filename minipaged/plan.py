"""How many users fit in a given memory, from a model's config alone."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from minipaged import checks
from minipaged.models.base import ModelShape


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
    kv_dtype: torch.dtype,
    context: int,
    typical_length: int,
    block_size: int,
) -> Capacity:
    per_token = ModelShape.from_config(config).kv_bytes_per_token(kv_dtype)
    slots = max(0, memory - weight_bytes) // per_token
    blocks_each = -(-typical_length // block_size)
    paged = slots // block_size // blocks_each
    return Capacity(weight_bytes, per_token, slots, slots // context, paged)


def parse_size(text: str) -> int:
    """Bytes, from "24GB" (powers of 1,000) or "24GiB" (powers of 1,024)."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt])(i?)b?", text.strip().lower())
    if not match or not float(match[1]):
        checks.reject("--memory", "a size such as 24GB or 512MiB", text)
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2])))
