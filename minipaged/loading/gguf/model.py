"""A model in GGUF files: its config and its checkpoint, as an ordinary model has them."""

import math
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy import ndarray

from minipaged.checks import explain_failure
from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.gguf.architectures import ARCHITECTURES
from minipaged.loading.gguf.contents import list_contents
from minipaged.loading.gguf.generation import generation_config
from minipaged.loading.gguf.header import StoredTensor
from minipaged.loading.gguf.parts import Parts
from minipaged.loading.gguf.settings import Settings
from minipaged.loading.gguf.tensors import FLOATS, as_stored, map_bytes, refuse_other_types
from minipaged.loading.stored import Quantized
from minipaged_kernels.matrices import Matrix

# By the file's general.type.
NOT_MODELS = {
    "adapter": "It is a LoRA adapter. Merge it into its base with llama-export-lora.",
    "mmproj": "It is the part of a model that reads images or sound. Name the model's main file.",
    "imatrix": "It is an importance matrix, which only llama-quantize reads.",
}


class GgufModel:
    """Checked as far as its headers allow. Only `paths` and `checkpoint` need the weights."""

    def __init__(self, name: str | os.PathLike[str], parts: Parts) -> None:
        self.name, self.revision = os.path.expanduser(name), parts.source.revision
        self.parts = parts
        with explain_failure(f"Cannot use {self.name!r}"):
            settings = Settings(parts, _architecture(parts))
            self.architecture = ARCHITECTURES[settings.architecture]
            refuse_other_types(parts.tensors)
            options = self.architecture.options(settings)
            settings.refuse_unread()
            self.config = _make_config(options, _main_dtype(parts))
            self.contents = list_contents(settings, self.architecture.names, self.config)
            self.generation_config = generation_config(parts.metadata)

    def paths(self) -> list[Path]:
        return self.parts.paths()

    def stored_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.contents.values())

    def quantized(self) -> Quantized:
        tensors = [tensor for tensor in self.contents.values() if tensor.type not in FLOATS]
        return Quantized(sum(math.prod(t.shape) for t in tensors), sum(t.nbytes for t in tensors))

    def checkpoint(
        self, decode: Callable[[ndarray, StoredTensor], Matrix] = as_stored
    ) -> Checkpoint:
        paths = self.paths()

        def read(name: str, tensor: StoredTensor) -> Matrix:
            with explain_failure(f"Cannot read tensor {name!r} of {paths[tensor.part]}"):
                stored = decode(map_bytes(paths[tensor.part], tensor), tensor)
                return self.architecture.restore(name, stored, self.config)

        return Checkpoint({name: partial(read, name, t) for name, t in self.contents.items()})


def _architecture(parts: Parts) -> str:
    name = str(parts.metadata.get("general.architecture"))
    kind = "mmproj" if name == "clip" else str(parts.metadata.get("general.type"))
    if kind in NOT_MODELS:
        raise ValueError(NOT_MODELS[kind])
    if not parts.tensors:
        raise ValueError("It has no tensors. A file with only a vocabulary can be a tokenizer=.")
    if name not in ARCHITECTURES:
        raise ValueError(
            f"Its architecture is {name[:40]!r}, and GGUF files are supported only for "
            f"{', '.join(ARCHITECTURES)}. The model that it was made from may run."
        )
    if any(tensor.startswith("v.") for tensor in parts.tensors):  # its other tensors may differ too
        raise ValueError(
            "It holds a vision tower, as the files of Ollama's own converter do, and those are not "
            "supported. Get the model from a GGUF repository on Hugging Face."
        )
    return name


def _main_dtype(parts: Parts) -> torch.dtype:
    """That of most weights. Where quantised ones cannot stay so, a GPU makes them bfloat16."""
    weights: Counter[str] = Counter()
    for tensor in parts.tensors.values():
        weights[tensor.type] += math.prod(tensor.shape)
    is_quantized = bool(weights.keys() - FLOATS.keys())
    return torch.bfloat16 if is_quantized else FLOATS[weights.most_common(1)[0][0]]


def _make_config(options: dict[str, Any], dtype: torch.dtype) -> Any:
    import transformers

    if options["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"Transformers {transformers.__version__} does not know {options['model_type']}. "
            "Upgrade it."
        )
    # A family's usual ids may lie outside this vocabulary. The generation config has the true ones.
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    return transformers.AutoConfig.for_model(**options, **no_tokens, dtype=dtype)
