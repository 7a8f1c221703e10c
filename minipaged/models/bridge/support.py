"""What a config alone says about a model, even one that we have no definition of."""

import copy
import re
from typing import Any

import torch

from minipaged import checks
from minipaged.models.base import ModelShape, declared_option
from minipaged.models.families import MULTIMODAL

RECURRENT_OPTION = re.compile(r"mamba|ssm_|state_size|conv_kernel|conv1d|conv_L_cache|lru_width")
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


class Unsupported(ValueError):
    """Its message completes "this model is not supported: ..."."""


def check_config(config: Any) -> None:
    """Refuse what is plain before any weights are fetched. `probe.py` finds the rest."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if getattr(config, "is_encoder_decoder", False):
        raise Unsupported("it is an encoder-decoder")
    if config.get_text_config() is not config:
        raise Unsupported(f"it is multimodal, and not one of {', '.join(MULTIMODAL)}")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or _is_encoder(config):
        raise Unsupported("it is not a causal language model")
    # A hybrid family may have a member whose layers are all attention, as Granite 4 does.
    kinds = getattr(config, "layer_types", None)
    if not kinds or not ATTENTION_LAYERS.issuperset(kinds):
        for option in filter(RECURRENT_OPTION.search, config.to_dict()):
            if declared_option(config, option) is not None:
                raise Unsupported(f"it has state-space or convolution layers ({option})")
    for option in (
        "attn_logit_softcapping",
        "use_bidirectional_attention",
        "alibi",
        "kv_lora_rank",
    ):
        if declared_option(config, option) not in (None, False, "vision"):  # among image tokens
            raise Unsupported(f"its attention has {option}, which our kernels lack")
    for option in ("num_attention_heads", "num_hidden_layers", "max_position_embeddings"):
        if not isinstance(getattr(config, option, None), int):
            raise Unsupported(f"its config gives no {option}")
    read_shape(config)


def read_shape(config: Any) -> ModelShape:
    return ModelShape.from_config(config).with_windows(windows(config))


def windows(config: Any) -> list[int | None]:
    """Without `layer_types`, a window is for all layers."""
    window = getattr(config, "sliding_window", None) or None
    if window is not None:
        checks.integer("sliding_window", window, 1)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - ATTENTION_LAYERS:
        raise Unsupported(f"it has layers of type {min(others)!r}")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def empty_model(config: Any) -> Any:
    """Transformers' model, with shapes but no memory."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config))


def count_parameters(config: Any, layers_only: bool = False, outside_linears: bool = False) -> int:
    """Tied weights count once."""
    model = empty_model(config)
    linears = {name for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    names = list(sizes)
    if layers_only:  # a layer's name has its number
        names = [name for name in names if re.search(r"\.\d+\.", name)]
    if outside_linears:
        names = [name for name in names if name.rpartition(".")[0] not in linears]
    return sum(sizes[name] for name in names)


def _is_encoder(config: Any) -> bool:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    return type(config) in MODEL_FOR_MASKED_LM_MAPPING
