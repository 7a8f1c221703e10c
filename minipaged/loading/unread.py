"""Tensors that a checkpoint holds and the model does not read."""

import logging
import re
from typing import Any

from minipaged.loading.checkpoint import BODY, short_name

logger = logging.getLogger("minipaged")

# Older checkpoints store these, though they follow from the config.
SAVED_BUFFER = re.compile(
    r"(\.(inv_freq|cos_cached|sin_cached|causal_mask|position_ids|_extra_state)"
    r"|\.(attn|attention)\.(masked_)?bias)$"
)
# They read images or sound, or guess later tokens, so the next token of a text does not need them.
SIDE_MODULE = re.compile(r"vision|visual|image|audio|projector|mtp")
LAYER = re.compile(r"layers\.(\d+)\.")
MOST_NAMED = 12


def check_unread(unread: list[str], every_name: list[str], config: Any) -> None:
    """Refuse those that lie inside the decoder: the config then describes another model."""
    unread = [name for name in unread if not SAVED_BUFFER.search(name)]
    read = {short_name(name) for name in every_name} - {short_name(name) for name in unread}
    modules_in_use = {_module(name) for name in read} | {"lm_head"}
    inside = [
        name
        for name in unread
        if (_module(name) in modules_in_use or BODY.match(name)) and not _is_aside(name, config)
    ]
    if inside:
        raise ValueError(
            f"The model's config has no place for these tensors: {_some(inside)}. Without them, "
            "the answers would not be the trained model's. Correct config.json, or delete them."
        )
    if unread:
        logger.info(f"These tensors are no part of the decoder, and are not used: {_some(unread)}.")


def _module(name: str) -> str:
    return short_name(name).partition(".")[0]


def _is_aside(name: str, config: Any) -> bool:
    """Some families number their layers for multi-token prediction after the decoder's own."""
    if layer := LAYER.match(short_name(name)):
        extra = int(layer[1]) - config.num_hidden_layers
        return 0 <= extra < (getattr(config, "num_nextn_predict_layers", None) or 0)
    return bool(SIDE_MODULE.search(_module(name)))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return f"{names[:MOST_NAMED]}{more}"
