"""The attention that we register in Transformers, and the calls to it that we refuse.

The model sees one long sequence with explicit positions, and keeps no cache. It builds no mask for
an attention that it does not know, so causality and windows are ours.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

NAME = "minipaged"

# From [tokens, heads + 2 * kv_heads, head_size], a scale and a window, to a layer's output.
Attend = Callable[[Tensor, float, int | None], Tensor]

# What a layer may hand its attention without changing the arithmetic. All else is refused.
HARMLESS = {
    "cache_position",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_embeddings",
    "position_ids",
    "return_dict",
    "use_cache",
}


class Unsupported(ValueError):
    """Its message completes "this model is not supported: ..."."""


@dataclass
class Step:
    """Travels to every layer's attention as the keyword argument `paged`."""

    heads: int
    tokens: int
    # For each layer in turn: what attends, its window, and (kv_heads, head_size).
    layers: Iterator[tuple[Attend, int | None, tuple[int, int]]]

    def run(self, body: Callable[..., Any], token_ids: Tensor, positions: Tensor) -> Tensor:
        out = body(input_ids=token_ids, position_ids=positions, use_cache=False, paged=self)
        if next(self.layers, None):
            raise Unsupported("not all its layers use Transformers' AttentionInterface")
        return out.last_hidden_state[0]


def paged_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_size], with RoPE applied
    key: Tensor,  # [1, kv_heads, tokens, head_size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged: Step | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if paged is None:
        raise Unsupported("its layers drop the keyword argument that carries our block tables")
    if (layer := next(paged.layers, None)) is None:
        raise Unsupported("it calls attention more than once in a layer")
    attend, window, (kv_heads, head_size) = layer
    for name in others.keys() - HARMLESS:
        if others[name] is not None:
            raise Unsupported(f"its attention takes {name!r}, which our kernels lack")
    if attention_mask is not None or sliding_window not in (None, window):
        raise Unsupported("its attention has a mask of its own")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if not is_causal:
        raise Unsupported("its attention is not causal")
    sizes = [(1, count, paged.tokens, head_size) for count in (paged.heads, kv_heads, kv_heads)]
    if [query.shape, key.shape, value.shape] != sizes:  # the kernels check no bounds
        raise Unsupported("its heads do not have the sizes that its config gives")

    qkv = torch.cat([x[0].transpose(0, 1) for x in (query, key, value)], dim=1)
    out = attend(qkv, head_size**-0.5 if scaling is None else float(scaling), window)
    return out.view(1, paged.tokens, paged.heads, -1).to(query.dtype), None


def use_paged_attention(config: Any) -> None:
    from transformers import AttentionInterface  # late: see `choose_device`

    AttentionInterface.register(NAME, paged_attention)
    config._attn_implementation = NAME
