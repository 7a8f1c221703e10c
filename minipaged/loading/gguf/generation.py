"""The generation config of a GGUF file: its end tokens, and how it asks to be sampled."""

import logging
from typing import Any

from minipaged.loading.generation_config import SAMPLING, with_settings
from minipaged.loading.gguf.end_tokens import end_token_ids

logger = logging.getLogger("minipaged")

KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}
NOT_FOLLOWED = ("mirostat", "xtc_probability", "penalty_last_n", "sequence")  # llama.cpp's own


def generation_config(metadata: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    settings = {name: metadata[key] for name, key in KEYS.items() if key in metadata}
    # A file has no do_sample, since llama.cpp always samples.
    if settings.keys() & SAMPLING.keys() and settings.get("temperature") != 0:
        settings["do_sample"] = True
    if others := [name for name in NOT_FOLLOWED if metadata.get(f"general.sampling.{name}")]:
        logger.warning(
            f"These sampling defaults of the file are not followed: {', '.join(others)}."
        )
    return with_settings(GenerationConfig(eos_token_id=end_token_ids(metadata) or None), settings)
