"""From a hub name, a folder or a loaded Transformers model to our own model definition."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from minipaged import checks
from minipaged.models.base import Model
from minipaged.models.checkpoint import Checkpoint, find_weight_files
from minipaged.models.gpt2 import GPT2
from minipaged.models.llama import Llama
from minipaged.models.weights import Weights
from minipaged.source import Source, explain_failure
from minipaged_kernels import Backend
from minipaged_kernels.machine import available_memory

FAMILIES: dict[str, type[GPT2 | Llama]] = {
    "gpt2": GPT2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
}


@dataclass(frozen=True)
class Pretrained:
    """A model's description, checked. Its weights are read only by `load`."""

    config: Any
    generation_config: Any
    origin: Any  # a Source, or the Transformers model that was passed in

    @classmethod
    def open(cls, model: Any, revision: str | None, trust_remote_code: bool) -> "Pretrained":
        from transformers import AutoConfig, GenerationConfig  # late: see `choose_device`

        if hasattr(model, "state_dict") and hasattr(model, "config"):
            _check_family(model.config.model_type, type(model).__name__)
            _check_options(model.config, trust_remote_code=False)
            generation = getattr(model, "generation_config", None)
            generation = generation or GenerationConfig.from_model_config(model.config)
            return cls(model.config, generation, model)
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            checks.reject("model", "a name, a folder or a Transformers model", model)

        source = Source(model, revision, trust_remote_code)
        settings = source.json("config.json")
        _check_family(settings.get("model_type"), source.name)
        with explain_failure(f"Cannot read the config of {source.name!r}"):
            config = AutoConfig.for_model(**settings)
        _check_options(config, trust_remote_code)
        if not source.file("generation_config.json"):
            return cls(config, GenerationConfig.from_model_config(config), source)
        with explain_failure(f"Cannot read the generation config of {source.name!r}"):
            generation = GenerationConfig.from_dict(source.json("generation_config.json"))
        return cls(config, generation, source)

    @property
    def end_token_ids(self) -> frozenset[int]:
        ids = self.generation_config.eos_token_id
        ids = [ids] if isinstance(ids, int) else ids or []
        return frozenset(i for i in ids if 0 <= i < self.config.vocab_size)

    def require_memory(self, purpose: str, dtype: torch.dtype, widens: bool = True) -> None:
        """Fail now, rather than be killed half-way. Unless it `widens`, 16 bits stay 16 bits."""
        stored = (self.config.dtype or torch.float32).itemsize
        kept = dtype.itemsize if widens else min(dtype.itemsize, stored)
        size = sum(path.stat().st_size for path in find_weight_files(self.origin)) * kept / stored
        if size > (available := available_memory()):
            raise ValueError(
                f"{purpose} needs {size / 1e9:.1f} GB, but only {available / 1e9:.1f} GB of memory "
                "is available. Choose a smaller model."
            )

    def load(self, backend: Backend) -> Model:
        if isinstance(self.origin, Source):
            checkpoint = Checkpoint.from_files(find_weight_files(self.origin))
        else:
            checkpoint = Checkpoint.from_model(self.origin)
        return FAMILIES[self.config.model_type](self.config, Weights(checkpoint, backend))


def _check_family(model_type: Any, name: str) -> None:
    if model_type not in list(FAMILIES):
        raise ValueError(
            f"{name!r} has model_type {model_type!r}, which is not supported. "
            f"Supported: {', '.join(FAMILIES)}."
        )


def _check_options(config: Any, trust_remote_code: bool) -> None:
    """An option that changes the arithmetic is honoured by the model, or refused here."""
    for option in ("quantization_config", "add_cross_attention", "attention_chunk_size"):
        if getattr(config, option, None):
            raise ValueError(f"The model's {option} is not supported.")
    checks.one_of("The model's is_causal", getattr(config, "is_causal", True), [True])
    if trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        raise ValueError("The model's auto_map names code of its own, which is not supported.")
    FAMILIES[config.model_type].check(config)
