"""From a hub name, a folder or a loaded Transformers model to a model that we can run."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from minipaged import checks
from minipaged.checks import explain_failure
from minipaged.models.base import Model
from minipaged.models.checkpoint import Checkpoint, find_weight_files
from minipaged.models.gpt2 import GPT2
from minipaged.models.llama import Llama
from minipaged.models.source import Source
from minipaged.models.support import check_config, count_parameters
from minipaged.models.weights import Weights
from minipaged_kernels import Backend
from minipaged_kernels.machine import available_memory
from minipaged_kernels.quantization import BYTES_PER_WEIGHT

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
    is_native: bool  # or else Transformers' own code runs it

    @classmethod
    def open(
        cls, model: Any, revision: str | None, trust_remote_code: bool, model_impl: str = "auto"
    ) -> "Pretrained":
        from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig  # see `choose_device`

        if hasattr(model, "state_dict") and hasattr(model, "config"):
            is_native = _check(model.config, model_impl, trust_remote_code=False)
            generation = getattr(model, "generation_config", None)
            generation = generation or GenerationConfig.from_model_config(model.config)
            return cls(model.config, generation, model, is_native)
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            checks.reject("model", "a name, a folder or a Transformers model", model)

        source = Source(model, revision, trust_remote_code)
        settings = source.json("config.json")
        if not isinstance(kind := settings.get("model_type"), str) or kind not in CONFIG_MAPPING:
            raise ValueError(f"{source.name!r} has model_type {kind!r}, unknown to Transformers.")
        with explain_failure(f"Cannot read the config of {source.name!r}"):
            config = AutoConfig.for_model(**settings)
        is_native = _check(config, model_impl, trust_remote_code)
        if not source.file("generation_config.json"):
            return cls(config, GenerationConfig.from_model_config(config), source, is_native)
        with explain_failure(f"Cannot read the generation config of {source.name!r}"):
            generation = GenerationConfig.from_dict(source.json("generation_config.json"))
        return cls(config, generation, source, is_native)

    @property
    def end_token_ids(self) -> frozenset[int]:
        ids = self.generation_config.eos_token_id
        ids = [ids] if isinstance(ids, int) else ids or []
        return frozenset(i for i in ids if 0 <= i < self.config.vocab_size)

    def stored_bytes(self) -> float:
        return sum(path.stat().st_size for path in find_weight_files(self.origin))

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    def loaded_bytes(
        self, parameters: float, dtype: torch.dtype, widens: bool, quantized: bool
    ) -> float:
        """Unless the back end `widens` them, 16 bits stay 16 bits."""
        kept: float = dtype.itemsize if widens else min(dtype.itemsize, self.stored_dtype.itemsize)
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
        if self.is_native:
            return FAMILIES[self.config.model_type](self.config, self.weights(backend))
        from minipaged.models.fallback import TransformersModel
        from minipaged.models.probe import probe

        original = self._load_transformers() if isinstance(self.origin, Source) else self.origin
        with explain_failure(_refusal(self.config)):
            try:
                model = TransformersModel(original, backend)
                probe(model)
                return model
            except torch.OutOfMemoryError as error:
                not_the_models_fault = error
        raise not_the_models_fault

    def weights(self, backend: Backend) -> Weights:
        return Weights(self.checkpoint(), backend)

    def checkpoint(self) -> Checkpoint:
        if isinstance(self.origin, Source):
            return Checkpoint.from_files(find_weight_files(self.origin))
        return Checkpoint.from_model(self.origin)

    def _load_transformers(self) -> Any:
        from transformers import AutoModelForCausalLM

        stored = self.checkpoint().float_dtypes()  # which need not be what the config says
        dtype = stored.pop() if len(stored) == 1 else torch.float32
        with explain_failure(f"Transformers cannot load {self.origin.name!r}"):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.origin.name, dtype=dtype, output_loading_info=True, **self.origin.options
            )
        for name in sorted(report["missing_keys"]):  # it would go on with random numbers
            raise ValueError(f"The checkpoint has no tensor {name!r}, which its config calls for.")
        return model


def _check(config: Any, model_impl: str, trust_remote_code: bool) -> bool:
    """An option that changes the arithmetic is honoured, or refused. Returns `is_native`."""
    for option in ("quantization_config", "add_cross_attention", "attention_chunk_size"):
        if getattr(config, option, None):
            raise ValueError(f"The model's {option} is not supported.")
    checks.one_of("The model's is_causal", getattr(config, "is_causal", True), [True])
    if trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        raise ValueError(
            "The model's auto_map names code of its own, which is not supported. Leave out "
            "trust_remote_code to use Transformers' code for it."
        )
    if model_impl != "transformers" and config.model_type in FAMILIES:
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
