"""What a config alone says about a model, even one that we have no definition of."""

import copy
import re
from itertools import repeat
from typing import Any

import torch

from minipaged import checks
from minipaged.models.base import ModelShape, declared_option
from minipaged.models.bridge.attention import Step, Unsupported, use_paged_attention
from minipaged.models.families import MULTIMODAL

RECURRENT_OPTION = re.compile(r"mamba|ssm_|state_size|conv_kernel|conv1d|conv_L_cache|lru_width")
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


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
    _rehearse(config)


@torch.no_grad()
def _rehearse(config: Any) -> None:
    """A step with shapes but no numbers shows what the model would ask of our attention."""
    shape, model = read_shape(config), empty_model(config)
    use_paged_attention(model.config)
    model.config._experts_implementation = "batched_mm"  # it never looks at which are chosen
    attends = repeat(lambda qkv, scale, window: qkv[:, : shape.heads])
    step = Step(shape.heads, 1, zip(attends, windows(config), shape.kv_shapes, strict=False))
    token = torch.zeros(1, 1, dtype=torch.int64, device="meta")
    try:
        step.run(model.get_decoder(), token, token)
    except Unsupported:
        raise
    except Exception:  # its code needs the numbers, so it is left to the probe
        pass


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


def count_parameters(config: Any, layers_only: bool = False) -> int:
    """Tied weights count once."""
    sizes = {name: parameter.numel() for name, parameter in empty_model(config).named_parameters()}
    in_layer = re.compile(r"\.\d+\.").search  # a layer's name has its number
    return sum(size for name, size in sizes.items() if not layers_only or in_layer(name))


def _is_encoder(config: Any) -> bool:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    return type(config) in MODEL_FOR_MASKED_LM_MAPPING
