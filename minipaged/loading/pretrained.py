"""A model's description: what its config says, which code runs it, and where its weights are."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from minipaged import checks
from minipaged.checks import explain_failure
from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.config_check import choose_definition
from minipaged.loading.gc_pause import collector_paused
from minipaged.loading.generation_config import (
    read_end_token_ids,
    read_generation_config,
    with_settings,
)
from minipaged.loading.gguf.model import GgufModel
from minipaged.loading.gguf.names import locate
from minipaged.loading.gguf.parts import Parts
from minipaged.loading.layout import base_refusal, find_layout
from minipaged.loading.lora.adapter import Adapter
from minipaged.loading.lora.base_config import require_same_config
from minipaged.loading.lora.merge import AdapterTensors, merge_adapter
from minipaged.loading.multimodal import keep_text_model, text_config
from minipaged.loading.source import Source
from minipaged.loading.stored import Quantized, StoredWeights, TransformersFiles
from minipaged.models.base import ModelShape
from minipaged.models.bridge import support
from minipaged.models.families import MULTIMODAL, Definition


@dataclass(frozen=True)
class Pretrained:
    """Checked, so that a refusal costs no download of weights. `loader.py` reads those."""

    config: Any  # of the text model
    whole_config: Any  # another, if the text model is part of a multimodal one
    generation_config: Any
    origin: Any  # the weights' Source, a GgufModel, or the Transformers model that was passed in
    definition: Definition | None  # None if Transformers' own code runs it
    adapter: Adapter | None = None
    holds_its_adapter: bool = False  # so the adapter beside the weights is not applied

    @classmethod
    def open(
        cls, model: Any, revision: str | None, trust_remote_code: bool, model_impl: str = "auto"
    ) -> "Pretrained":
        """`model` is a hub name, a path, a Transformers model, or a description that is open."""
        if isinstance(model, Pretrained):
            return model
        if hasattr(model, "state_dict") and hasattr(model, "config"):
            return cls._from_model(model, model_impl)
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            checks.reject("model", "a name, a folder or a Transformers model", model)
        source, gguf_files = locate(model, revision, trust_remote_code)
        if gguf_files:
            return cls._from_gguf(model, Parts(source, gguf_files), model_impl)
        base, adapter, is_merged = find_layout(source)
        if adapter and base is not adapter.source:  # the user has not named the base
            with explain_failure(base_refusal(adapter)):
                pretrained = cls._from_files(base, model_impl)
            own = adapter.source
            # Some repositories keep a copy of the adapter's options under this name.
            if own.has("config.json") and "model_type" in own.json("config.json"):
                require_same_config(adapter, text_config(_read_config(own)), pretrained.config)
        else:
            pretrained = cls._from_files(base, model_impl)
        if adapter:
            pretrained = pretrained._with_adapter(adapter)
        return replace(pretrained, holds_its_adapter=is_merged)

    @classmethod
    def _from_model(cls, model: Any, model_impl: str) -> "Pretrained":
        from transformers import GenerationConfig  # late: see `choose_device`

        if hasattr(model, "get_base_model") or any(".base_layer." in n for n in model.state_dict()):
            raise ValueError(
                "This model has a PEFT adapter. Pass the adapter's folder, or the result of "
                "merge_and_unload()."
            )
        config = text_config(model.config)
        definition = choose_definition(config, model_impl, trust_remote_code=False)
        generation = getattr(model, "generation_config", None)
        generation = generation or GenerationConfig.from_model_config(model.config)
        return cls(config, model.config, generation, model, definition)

    @classmethod
    @collector_paused()  # the first call imports Transformers
    def _from_files(cls, source: Source, model_impl: str) -> "Pretrained":
        whole_config = _read_config(source)
        config = text_config(whole_config)
        definition = choose_definition(config, model_impl, source.trust_remote_code)
        generation = read_generation_config(source, source.json("config.json"))
        return cls(config, whole_config, generation, source, definition)

    @classmethod
    @collector_paused()
    def _from_gguf(cls, name: Any, parts: Parts, model_impl: str) -> "Pretrained":
        model = GgufModel(name, parts)
        definition = choose_definition(model.config, model_impl, trust_remote_code=False)
        return cls(model.config, model.config, model.generation_config, model, definition)

    def _with_adapter(self, adapter: Adapter) -> "Pretrained":
        config = copy.deepcopy(self.config)
        AdapterTensors.open(adapter).resize(config)
        generation = read_generation_config(adapter.source) or self.generation_config
        if generation.eos_token_id is None:
            generation.eos_token_id = self.generation_config.eos_token_id
        return replace(self, config=config, generation_config=generation, adapter=adapter)

    def with_generation_settings(self, settings: Mapping[str, Any]) -> "Pretrained":
        return replace(self, generation_config=with_settings(self.generation_config, settings))

    @property
    def files(self) -> StoredWeights | None:
        """None for a model that was passed in."""
        if isinstance(self.origin, Source):
            return TransformersFiles(self.origin)
        return self.origin if isinstance(self.origin, GgufModel) else None

    @property
    def named_source(self) -> Source | GgufModel | None:
        """What the user named: the adapter if there is one, or else the weights."""
        if self.adapter:
            return self.adapter.source
        return self.origin if self.files else None

    @property
    def is_multimodal(self) -> bool:
        return self.whole_config.model_type in MULTIMODAL

    @property
    def quantized(self) -> Quantized:
        return self.files.quantized() if self.files else Quantized()

    @property
    def is_quantized(self) -> bool:
        """Some matrices reach the back end so: a GGUF file's, unless Transformers' code runs it."""
        return bool(self.definition and self.quantized.weights)

    @property
    def shape(self) -> ModelShape:
        read_shape = self.definition.model.read_shape if self.definition else support.read_shape
        return read_shape(self.config)

    @property
    def end_token_ids(self) -> frozenset[int]:
        return read_end_token_ids(self.generation_config, self.config.vocab_size)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    def stored_bytes(self) -> int:
        return self.files.stored_bytes() if self.files else 0

    def checkpoint(self) -> Checkpoint:
        """The text model's tensors, with any adapter merged."""
        checkpoint = self.files.checkpoint() if self.files else Checkpoint.from_model(self.origin)
        # A text model that was taken out of a multimodal one may be saved under its old names.
        if self.is_multimodal or "language_model.embed_tokens.weight" in checkpoint:
            keep_text_model(checkpoint)
        if self.adapter:
            merge_adapter(self.adapter, checkpoint, self.config)
        return checkpoint


def _read_config(source: Source) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    settings = source.json("config.json")
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise ValueError(f"{source.name!r} has model_type {kind!r}, unknown to Transformers.")
    with explain_failure(f"Cannot read the config of {source.name!r}"):
        return AutoConfig.for_model(**settings)
