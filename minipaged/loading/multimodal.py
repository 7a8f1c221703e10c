"""The text model inside a checkpoint that also takes images or sound."""

import copy
import re
from typing import Any

from minipaged.loading.checkpoint import Checkpoint
from minipaged.models.families import MULTIMODAL

OTHER_MODALITY = re.compile(r"(embed_)?(vision|audio)[a-z_]*\.|multi_modal_projector\.|visual\.")
TEXT_MODEL = re.compile(r"^language_model\.(model\.)?")


def text_config(config: Any) -> Any:
    """The config itself, unless it is that of a multimodal model which we can take apart."""
    if config.model_type not in MULTIMODAL:
        return config
    text = copy.deepcopy(config.get_text_config())
    # The head belongs to the outer model.
    text.tie_word_embeddings = bool(config.tie_word_embeddings)
    if config.model_type == "gemma3":
        text.final_logit_softcapping = None
    text.dtype = config.dtype or text.dtype
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return text


def text_name(name: str) -> str | None:
    """A tensor's short name within the text model. None if it serves another modality."""
    return None if OTHER_MODALITY.match(name) else TEXT_MODEL.sub("", name)


def keep_text_model(checkpoint: Checkpoint) -> None:
    readers, checkpoint.readers = checkpoint.readers, {}
    for name, reader in readers.items():
        if new := text_name(name):
            checkpoint.readers[new] = reader
            if new != name and "lm_head" not in new:
                checkpoint.full_names[new] = f"model.{new}"
