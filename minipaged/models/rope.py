"""How fast each pair of a head's dimensions turns with position."""

from typing import Any

import torch
from torch import Tensor

from minipaged import checks

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")


def rope_frequencies(
    config: Any, head_size: int, layer_type: str | None = None, may_be_partial: bool = False
) -> tuple[Tensor, float]:
    """Radians per position, [head_size / 2], and a factor for the cosines and sines.

    A partial RoPE turns only a head's first dimensions, and has so many fewer frequencies.
    """
    rope = (config.rope_parameters.get(layer_type) or {}) if layer_type else config.rope_parameters
    checks.one_of("The model's rope_type", rope.get("rope_type"), ROPE_TYPES)
    share = rope.get("partial_rotary_factor", 1)
    if not may_be_partial and rope["rope_type"] != "proportional":  # which fills up with zeros
        checks.one_of("The model's partial_rotary_factor", share, [1])
    turning = int(head_size * checks.number("The model's partial_rotary_factor", share, 0, 1))
    if head_size % 2:
        checks.reject("The model's head_dim", "even", head_size)
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, turning, 2, dtype=torch.float32) / turning
        return 1.0 / rope["rope_theta"] ** exponents, 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # late: see `choose_device`

    frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    return frequencies, float(scale)


def context_limit(config: Any) -> tuple[int, str]:
    """The longest sequence that can be computed exactly, and the reason for that limit."""
    rope = getattr(config, "rope_parameters", None) or {}
    each_kind_of_layer = [part for part in rope.values() if isinstance(part, dict)] or [rope]
    return min(_limit(part, config.max_position_embeddings) for part in each_kind_of_layer)


def _limit(rope: dict[str, Any], length: int) -> tuple[int, str]:
    kind = rope.get("rope_type")
    if rope.get("factor") == 1 and rope.get("short_factor", ()) == rope.get("long_factor"):
        kind = "default"  # a LongRoPE that never changes, as a Llama 3 GGUF file is given
    if kind == "longrope":
        length = min(length, rope["original_max_position_embeddings"])
    if kind in ("dynamic", "longrope"):
        return length, f"beyond it, {kind!r} RoPE changes the angles of keys already stored"
    if kind == "yarn" and rope.get("factor"):  # Qwen's configs leave the stretch out of the length
        length = max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return length, "that is the model's context length"
