"""A GGUF file's RoPE, as Transformers' `rope_parameters`."""

import math
from typing import Any

from minipaged import checks
from minipaged.loading.gguf.settings import Settings

DIVISORS = "rope_freqs.weight"  # a tensor: each pair's frequency is divided by its number there
STILL = 1e29  # a pair with a larger divisor than this does not turn
LONGEST_CONTEXT = 2**25


def read_rope(settings: Settings, head_size: int) -> dict[str, Any]:
    """For a model whose heads turn whole."""
    settings.require("rope.dimension_count", head_size)
    divisors = settings.vector(DIVISORS, head_size // 2)
    if divisors is None or set(divisors) == {1}:
        return scaled_rope(settings)
    for divisor in divisors:
        checks.number(f"Each number of {DIVISORS}", divisor, 1e-6)
    # The file lacks the options from which Llama 3's divisors were made. LongRoPE takes two lists
    # of divisors, for short texts and for long, so it can stand in.
    return _plain(settings) | {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context_length(settings),
    }


def scaled_rope(settings: Settings) -> dict[str, Any]:
    kind = settings.get("rope.scaling.type", "linear")
    checks.one_of(f"{settings.prefix}rope.scaling.type", kind, ["none", "linear", "yarn"])
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0))
    if kind == "none" or factor == 0 or (kind, factor) == ("linear", 1):
        return _plain(settings)
    checks.number(f"{settings.prefix}rope.scaling.factor", factor, 1, 2**12)
    rope = _plain(settings) | {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return rope
    key, context = "rope.scaling.original_context_length", context_length(settings)
    rope["original_max_position_embeddings"] = settings.integer(key, context, high=LONGEST_CONTEXT)
    rope |= settings.optional(
        settings.number,
        beta_fast="rope.scaling.yarn_beta_fast",
        beta_slow="rope.scaling.yarn_beta_slow",
    )
    # The converter stores `attention_factor` here, but also DeepSeek-R1-0528-Qwen3's `attn_factor`,
    # which Transformers ignores. Only the latter is below 1.
    if (scale := settings.number("rope.scaling.yarn_attn_factor", 0)) >= 1:
        rope["attention_factor"] = scale
    if multiplier := settings.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return rope | settings.optional(settings.get, truncate="rope.scaling.yarn_truncate")


def two_ropes(settings: Settings, head_size: int) -> dict[str, Any]:
    """Gemma 4's and LFM3's. In full attention, the divisors hold a head's last pairs still."""
    settings.require("rope.dimension_count", head_size)
    pairs = head_size // 2
    divisors = settings.vector(DIVISORS, pairs) or []
    turning = divisors.count(1)
    if not turning or not all(divisor > STILL for divisor in divisors[turning:]):
        raise ValueError(f"Tensor {DIVISORS!r} must hold ones, and then only huge numbers.")
    partial = {"rope_type": "proportional", "partial_rotary_factor": share(turning, pairs)}
    return {
        "full_attention": scaled_rope(settings) if turning == pairs else _plain(settings) | partial,
        "sliding_attention": _plain(settings, "rope.freq_base_swa"),
    }


def context_length(settings: Settings) -> int:
    return settings.integer("context_length", high=LONGEST_CONTEXT)


def share(part: int, whole: int) -> float:
    """Multiplied by `whole` and rounded down, it gives `part` again."""
    fraction = part / whole
    return fraction if int(fraction * whole) == part else math.nextafter(fraction, 1)


def _plain(settings: Settings, key: str = "rope.freq_base") -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": settings.number(key, 10_000, low=1)}
