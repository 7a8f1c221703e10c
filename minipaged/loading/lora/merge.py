"""Merging a LoRA adapter into a checkpoint, one tensor at a time as each is read.

An adapted layer computes `W x + scale * B (A x)`, where A and B are thin. That is the same as one
matrix `W + scale * B A`, so the engine never has to know that there was an adapter.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minipaged.loading.checkpoint import Checkpoint, Reader, open_tensors, short_name
from minipaged.loading.lora.adapter import Adapter
from minipaged.loading.multimodal import keep_text_model, text_name
from minipaged.models.weights import refuse_if_quantised

LORA_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in)\.weight")
HEAD, NEOX_HEAD = "lm_head.weight", "embed_out.weight"
BASE_LAYER = ".base_layer."  # in the name of a tensor that lies under an update
MOST_ROUNDINGS = 3  # a merge in 16 bits may round the base, the update and their sum


@dataclass
class AdapterTensors:
    """Names are those of the model that was trained."""

    parts: dict[str, dict[str, Reader]]  # for each adapted layer: "A", "B" and so on
    replacements: dict[str, Reader]  # whole tensors: `modules_to_save`, biases, grown embeddings

    @classmethod
    def open(cls, adapter: Adapter) -> "AdapterTensors":
        tensors = cls(defaultdict(dict), {})
        for name, reader in open_tensors(adapter.path).items():
            name = name.partition("base_model.model.")[2] or name
            name = name.replace(".default.", ".")  # an adapter's name, in a plain state_dict
            if text_name(short_name(name)) is None:
                continue
            if part := LORA_PART.fullmatch(name):
                tensors.parts[part[1]][part[2]] = reader
            elif ".original_module." not in name:  # what a trained copy has replaced
                tensors.replacements[name.replace(".modules_to_save.", ".")] = reader
        if not tensors.parts and not tensors.replacements:
            raise ValueError(f"{adapter.path} holds no tensors for the text model.")
        return tensors

    @property
    def names(self) -> list[str]:
        return [*self.replacements, *(f"{layer}.weight" for layer in self.parts)]

    def vocab_size(self) -> int | None:
        """A fine-tune that added tokens has saved its larger embedding."""
        for name, read in self.replacements.items():
            if _has_a_row_for_each_token(name):
                return len(read())
        return None

    def resize(self, config: Any) -> None:
        """Gemma 4 has a second table with a row for each token."""
        config.vocab_size = self.vocab_size() or config.vocab_size
        for name, read in self.replacements.items():
            if name.endswith("embed_tokens_per_layer.weight"):
                config.vocab_size_per_layer_input = len(read())


def merge_adapter(adapter: Adapter, checkpoint: Checkpoint, config: Any) -> None:
    tensors, readers = AdapterTensors.open(adapter), checkpoint.readers
    if config.tie_word_embeddings and any(map(_has_a_row_for_each_token, tensors.names)):
        _untie(checkpoint, tensors)
    for name, reader in tensors.replacements.items():
        readers[_find(name.replace(BASE_LAYER, "."), checkpoint)] = reader
    for layer, parts in tensors.parts.items():
        name = _find(f"{layer}.weight", checkpoint)
        readers[name] = partial(_merge, adapter, layer, readers[name], parts, config.model_type)


def is_merged_into(
    adapter: Adapter, weights: Checkpoint, original: Checkpoint, model_type: Any
) -> bool | None:
    """Judged by one matrix that the adapter changes. None if it is neither before nor after."""
    for checkpoint in (weights, original):
        keep_text_model(checkpoint)
    for layer, parts in AdapterTensors.open(adapter).parts.items():
        name = f"{layer}.weight"
        found, before = (each.take_floats(_find(name, each)) for each in (weights, original))
        if found.shape != before.shape:
            continue
        after = _merge(adapter, layer, before.float, parts, model_type)
        if torch.equal(after.to(found.dtype), before.to(found.dtype)):
            continue
        if torch.equal(found, before.to(found.dtype)):
            return False
        miss, rounding = (found - after).norm(), (after.bfloat16() - after).norm()
        is_after = miss <= MOST_ROUNDINGS * rounding and miss < (found.float() - before).norm()
        return True if is_after else None
    return None


def _untie(checkpoint: Checkpoint, tensors: AdapterTensors) -> None:
    """An adapter changes the embedding and the head separately, though they were one matrix."""
    readers = checkpoint.readers
    if embedding := next(filter(EMBEDDING.fullmatch, readers), None):
        readers.setdefault(HEAD, readers[embedding])
        for name, reader in tensors.replacements.items():
            if BASE_LAYER in name and _has_a_row_for_each_token(name):  # that one matrix, saved
                readers[HEAD] = readers[embedding] = reader


def _has_a_row_for_each_token(name: str) -> bool:
    name = name.replace(BASE_LAYER, ".")
    return bool(EMBEDDING.fullmatch(name)) or name.endswith((HEAD, NEOX_HEAD))


def _find(name: str, checkpoint: Checkpoint) -> str:
    short = text_name(short_name(name)) or name
    if short in (HEAD, NEOX_HEAD):
        candidates = [HEAD, NEOX_HEAD]
    else:  # the body may have a name of its own
        candidates = [short, short.partition(".")[2]]
    # LFM3's gate has one name in the model, and another in its files.
    candidates.append(short.replace(".self_attn.g_proj.", ".self_attn.gate_proj."))
    for candidate in candidates:
        if candidate in checkpoint:
            return candidate
    raise ValueError(
        f"The adapter changes {name!r}, which the base model's files lack. Is this its base? If "
        "so, merge the two with PEFT's merge_and_unload()."
    )


def _merge(
    adapter: Adapter, layer: str, base: Reader, readers: dict[str, Reader], model_type: Any
) -> Tensor:
    """The result is float32: rounding it to 16 bits would lose much of a small update."""
    parts = {name: reader().float() for name, reader in readers.items()}
    is_dora = bool(adapter.options.get("use_dora"))
    is_transposed = model_type == "gpt2" and ".c_" in layer
    if parts.keys() == {"embedding_A", "embedding_B"} and not is_dora:
        a, b, is_transposed = parts["embedding_A"], parts["embedding_B"], True
    elif parts.keys() == ({"A", "B", "magnitude_vector"} if is_dora else {"A", "B"}):
        a, b = parts["A"], parts["B"]
    else:
        raise ValueError(
            f"The adapter cannot be merged: with use_dora={is_dora}, {layer!r} has {sorted(parts)}."
        )
    stored = base()
    refuse_if_quantised(f"{layer}.weight", stored)
    weight = stored.float().T if is_transposed else stored.float()  # [outputs, inputs]
    rank = adapter.rank(layer)
    if weight.dim() != 2 or (b.shape, a.shape) != ((len(weight), rank), (rank, weight.shape[1])):
        raise ValueError(
            f"The adapter does not fit this base model. At {layer!r}, with r={rank}, it has "
            f"{tuple(b.shape)} times {tuple(a.shape)} for a matrix of {tuple(weight.shape)}."
        )
    merged = weight + adapter.scale(layer) * (b @ a)
    if is_dora:  # DoRA learns the length of each row apart from its direction
        merged *= parts["magnitude_vector"].view(-1, 1) / merged.norm(dim=1, keepdim=True)
    return merged.T if is_transposed else merged
