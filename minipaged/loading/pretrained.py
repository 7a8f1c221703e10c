"""From a hub name, a folder or a loaded Transformers model to a model that we can run."""

import copy
import logging
import os
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from minipaged import checks
from minipaged.checks import explain_failure
from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.conversion import to_transformers
from minipaged.loading.generation_config import read_end_token_ids, read_generation_config
from minipaged.loading.layout import base_refusal, find_layout
from minipaged.loading.lora.adapter import Adapter
from minipaged.loading.lora.merge import AdapterTensors, merge_adapter
from minipaged.loading.multimodal import MULTIMODAL, keep_text_model, text_config
from minipaged.loading.source import NOT_QUANTISED, Source
from minipaged.loading.weight_files import find_weight_files
from minipaged.models.base import Model, layers_differ
from minipaged.models.bridge.support import check_config, count_parameters
from minipaged.models.gpt2 import GPT2
from minipaged.models.llama import Llama
from minipaged.models.weights import Weights
from minipaged_kernels import Backend
from minipaged_kernels.machine import available_memory
from minipaged_kernels.quantization import BYTES_PER_WEIGHT

logger = logging.getLogger("minipaged")

FAMILIES: dict[str, type[GPT2 | Llama]] = {
    "gpt2": GPT2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
}
# Older checkpoints store these, though they follow from the config.
SAVED_BUFFER = re.compile(r"(rotary_emb\.inv_freq|\.attn\.(masked_)?bias)$")
MOST_NAMED = 12


@dataclass(frozen=True)
class Pretrained:
    """A model's description, checked. Its weights are read only by `load`."""

    config: Any  # of the text model
    whole_config: Any  # another, if the text model is part of a multimodal one
    generation_config: Any
    origin: Any  # the Source of the weights, or the Transformers model that was passed in
    adapter: Adapter | None
    is_native: bool  # or else Transformers' own code runs it
    warning: str | None  # about how its folder was understood

    @classmethod
    def open(
        cls, model: Any, revision: str | None, trust_remote_code: bool, model_impl: str = "auto"
    ) -> "Pretrained":
        if hasattr(model, "state_dict") and hasattr(model, "config"):
            return cls._from_model(model, model_impl)
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            checks.reject("model", "a name, a folder or a Transformers model", model)
        base, adapter, warning = find_layout(Source(model, revision, trust_remote_code))
        is_elsewhere = adapter and base is not adapter.source
        with explain_failure(base_refusal(adapter)) if adapter and is_elsewhere else nullcontext():
            pretrained = replace(cls._from_files(base, model_impl), warning=warning)
        return pretrained._with_adapter(adapter) if adapter else pretrained

    @classmethod
    def _from_model(cls, model: Any, model_impl: str) -> "Pretrained":
        from transformers import GenerationConfig  # late: see `choose_device`

        if hasattr(model, "get_base_model") or any(".base_layer." in n for n in model.state_dict()):
            raise ValueError(
                "This model has a PEFT adapter. Pass the adapter's folder, or the result of "
                "merge_and_unload()."
            )
        config = text_config(model.config)
        is_native = _check(config, model_impl, trust_remote_code=False)
        generation = getattr(model, "generation_config", None)
        generation = generation or GenerationConfig.from_model_config(model.config)
        return cls(config, model.config, generation, model, None, is_native, None)

    @classmethod
    def _from_files(cls, source: Source, model_impl: str) -> "Pretrained":
        from transformers import CONFIG_MAPPING, AutoConfig

        settings = source.json("config.json")
        if not isinstance(kind := settings.get("model_type"), str) or kind not in CONFIG_MAPPING:
            raise ValueError(f"{source.name!r} has model_type {kind!r}, unknown to Transformers.")
        with explain_failure(f"Cannot read the config of {source.name!r}"):
            whole_config = AutoConfig.for_model(**copy.deepcopy(settings))
        config = text_config(whole_config)
        is_native = _check(config, model_impl, source.trust_remote_code)
        generation = read_generation_config(source, settings)
        return cls(config, whole_config, generation, source, None, is_native, None)

    def _with_adapter(self, adapter: Adapter) -> "Pretrained":
        config = copy.deepcopy(self.config)
        config.vocab_size = AdapterTensors.open(adapter).vocab_size() or config.vocab_size
        generation = read_generation_config(adapter.source) or self.generation_config
        if generation.eos_token_id is None:
            generation.eos_token_id = self.generation_config.eos_token_id
        return replace(self, config=config, generation_config=generation, adapter=adapter)

    @property
    def named_source(self) -> Source | None:
        """What the user named: the adapter if there is one, or else the weights."""
        named = self.adapter.source if self.adapter else self.origin
        return named if isinstance(named, Source) else None

    @property
    def is_multimodal(self) -> bool:
        return self.whole_config.model_type in MULTIMODAL

    @property
    def end_token_ids(self) -> frozenset[int]:
        return read_end_token_ids(self.generation_config, self.config.vocab_size)

    def stored_bytes(self) -> float:
        return sum(path.stat().st_size for path in find_weight_files(self.origin).paths)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    def loaded_bytes(
        self, parameters: float, dtype: torch.dtype, widens: bool, quantized: bool
    ) -> float:
        """Unless the back end `widens` them, or an adapter is merged, 16 bits stay 16 bits."""
        kept: float = dtype.itemsize
        if not widens and not self.adapter:
            kept = min(kept, self.stored_dtype.itemsize)
        kept = BYTES_PER_WEIGHT if quantized else kept
        if self.is_native or (widens and not quantized):
            return parameters * kept
        # Transformers' code keeps all but its linear layers in the activations' dtype.
        others = count_parameters(self.config, outside_linears=True)
        return parameters * kept + others * ((dtype if widens else torch.float32).itemsize - kept)

    def require_memory(
        self, purpose: str, dtype: torch.dtype, widens: bool = True, quantized: bool = False
    ) -> None:
        """Fail now, rather than be killed half-way."""
        parameters = self.stored_bytes() / self.stored_dtype.itemsize
        size = self.loaded_bytes(parameters, dtype, widens, quantized)
        if size > (available := available_memory()):
            raise ValueError(
                f"{purpose} needs {size / 1e9:.1f} GB, but only {available / 1e9:.1f} GB of memory "
                "is available. Choose a smaller model."
            )

    def load(self, backend: Backend) -> Model:
        if not self.is_native:
            return self._load_on_transformers(backend)
        weights = self.weights(backend)
        model = FAMILIES[self.config.model_type](self.config, weights)
        self._report_unread(weights.checkpoint, list(weights.checkpoint))
        return model

    def weights(self, backend: Backend) -> Weights:
        return Weights(self.checkpoint(), backend)

    def checkpoint(self) -> Checkpoint:
        """The text model's tensors, with any adapter merged."""
        if isinstance(self.origin, Source):
            checkpoint = Checkpoint.from_files(find_weight_files(self.origin))
        else:
            checkpoint = Checkpoint.from_model(self.origin)
        if self.is_multimodal:
            keep_text_model(checkpoint)
        if self.adapter:
            merge_adapter(self.adapter, checkpoint, self.config)
        return checkpoint

    def _load_on_transformers(self, backend: Backend) -> Model:
        from minipaged.models.bridge.model import TransformersModel
        from minipaged.models.bridge.probe import probe

        original = self.origin
        if isinstance(original, Source) or self.is_multimodal:
            checkpoint = self.checkpoint()
            original, unread = to_transformers(checkpoint, self.config)
            self._report_unread(checkpoint, unread)
        with explain_failure(_refusal(self.config)):
            try:
                model = TransformersModel(original, backend)
                probe(model)
                return model
            except torch.OutOfMemoryError as error:
                not_the_models_fault = error
        raise not_the_models_fault

    def _report_unread(self, checkpoint: Checkpoint, names: list[str]) -> None:
        names = [name for name in names if not SAVED_BUFFER.search(name)]
        for unread, cause in [
            (names, "The model's config has no place for these tensors"),
            (checkpoint.outside_index, "The checkpoint's index does not list these tensors"),
        ]:
            if unread:
                more = f" and {len(unread) - MOST_NAMED} more" if len(unread) > MOST_NAMED else ""
                logger.warning(f"{cause}, so they are not used: {unread[:MOST_NAMED]}{more}.")
        if name := checkpoint.left_over:
            logger.warning(f"{self.origin.name!r} holds two checkpoints. Its {name} is not used.")


def _check(config: Any, model_impl: str, trust_remote_code: bool) -> bool:
    """An option that changes the arithmetic is honoured, or refused. Returns `is_native`."""
    for option in ("quantization_config", "quantization"):  # the second is MLX's
        if getattr(config, option, None):
            raise ValueError(f"The model has a {option}. {NOT_QUANTISED}")
    for option in ("add_cross_attention", "attention_chunk_size"):
        if getattr(config, option, None):
            raise ValueError(f"The model's {option} is not supported.")
    checks.one_of("The model's is_causal", getattr(config, "is_causal", True), [True])
    if trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        raise ValueError(
            "The model's auto_map names code of its own, which is not supported. Leave out "
            "trust_remote_code to use Transformers' code for it."
        )
    has_definition = config.model_type in FAMILIES and not layers_differ(config)
    if model_impl != "transformers" and has_definition:
        FAMILIES[config.model_type].check(config)
        return True
    if model_impl == "native":
        raise ValueError(
            f"This needs one of our own model definitions ({', '.join(FAMILIES)}), "
            f"but the model_type is {config.model_type!r}."
        )
    with explain_failure(_refusal(config)):
        check_config(config)
    return False


def _refusal(config: Any) -> str:
    return f"model_type {config.model_type!r} is not supported"
