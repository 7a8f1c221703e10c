"""Hugging Face's greedy decoding, and the comparison of our tokens with it."""

import itertools
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from minipaged.checks import explain_failure
from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.conversion import model_class, to_transformers
from minipaged.loading.footprint import require_memory
from minipaged.loading.gguf.model import GgufModel
from minipaged.loading.gguf.tensors import dequantized_by_gguf
from minipaged.loading.lora.adapter import Adapter
from minipaged.loading.lora.merge import AdapterTensors
from minipaged.loading.multimodal import keep_text_model, text_config
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.source import ADAPTER_CONFIG
from minipaged.loading.weight_files import find_weight_files

TIE = 1e-4  # float32 sums in another order can swap two logits this close


@dataclass(frozen=True)
class Greedy:
    token_ids: list[int]
    logits: Tensor  # [tokens, vocabulary], after any penalty or ban


@dataclass(frozen=True)
class Difference:
    """The first place where two outputs part. A token is None if that output had ended."""

    index: int
    ours: int | None
    theirs: int | None
    gap: float  # how far below Hugging Face's best logit our token lies

    @property
    def is_tie(self) -> bool:
        return self.gap <= TIE


def load_reference(
    model: str, revision: str | None = None, dtype: torch.dtype = torch.float32
) -> Any:
    """As little of our own code as the checkpoint allows, so that a fault of ours shows."""
    pretrained = Pretrained.open(model, revision, trust_remote_code=False)
    require_memory("Hugging Face's model", pretrained, dtype)
    source, adapter, config = pretrained.origin, pretrained.adapter, pretrained.whole_config
    if isinstance(source, GgufModel):
        reference, _ = to_transformers(source.checkpoint(dequantized_by_gguf), config, dtype)
        reference.generation_config = pretrained.generation_config
        return reference.eval()
    checkpoint = Checkpoint.from_files(find_weight_files(source))
    # With these, Transformers' own loader would read something else than the user means.
    has_adapter_files = adapter or source.file(ADAPTER_CONFIG)
    if not (has_adapter_files or checkpoint.is_wrapped):
        del checkpoint  # it may hold a whole pickle
        # Without the dtype, Transformers computes in whatever the checkpoint is stored in.
        with explain_failure(f"Transformers cannot load {source.name!r}"):
            loader = model_class(config).from_pretrained
            return loader(source.name, dtype=dtype, **source.options).eval()
    if adapter and not find_spec("peft"):
        raise ValueError("Hugging Face's model needs peft to apply an adapter: pip install peft")
    if adapter and pretrained.is_multimodal and not _knows_the_whole_model(adapter):
        keep_text_model(checkpoint)
        config = text_config(config)
    reference, _ = to_transformers(checkpoint, config, dtype)
    reference.generation_config = pretrained.generation_config
    if adapter:
        from peft import PeftModel

        if pretrained.config.vocab_size != config.get_text_config().vocab_size:
            reference.resize_token_embeddings(pretrained.config.vocab_size, mean_resizing=False)
        with explain_failure(f"PEFT cannot load {adapter.source.name!r}"):
            reference = PeftModel.from_pretrained(reference, adapter.path.parent).get_base_model()
    return reference.eval()


def reference_greedy(model: Any, prompt: list[int], max_tokens: int, **options: Any) -> Greedy:
    """`generate(do_sample=False)` on one prompt, with the end tokens and `options` alone."""
    result = _generate(model, prompt, max_tokens, output_scores=True, **options)
    return Greedy(result.sequences[0, len(prompt) :].tolist(), torch.cat(result.scores))


def reference_beams(
    model: Any, prompt: list[int], width: int, max_tokens: int, **options: Any
) -> list[list[int]]:
    """Beam search's sequences, best first, with their prompt and without their padding."""
    beams = {"num_beams": width, "num_return_sequences": width}
    result = _generate(model, prompt, max_tokens, output_scores=True, **beams, **options)
    lengths = len(prompt) + (result.beam_indices >= 0).sum(-1)
    return [row[:length].tolist() for row, length in zip(result.sequences, lengths, strict=True)]


def first_difference(token_ids: list[int], reference: Greedy) -> Difference | None:
    for index, (ours, theirs) in enumerate(itertools.zip_longest(token_ids, reference.token_ids)):
        if ours is None or theirs is None:
            return Difference(index, ours, theirs, float("inf"))
        if ours != theirs:
            logits = reference.logits[index]
            return Difference(index, ours, theirs, float(logits[theirs] - logits[ours]))
    return None


def _knows_the_whole_model(adapter: Adapter) -> bool:
    """It may have been trained on the text model alone, and PEFT would then match no name."""
    return any("language_model." in name for name in AdapterTensors.open(adapter).names)


def _generate(model: Any, prompt: list[int], max_tokens: int, **options: Any) -> Any:
    shipped = model.generation_config
    # Otherwise a checkpoint's repetition_penalty applies even to greedy decoding.
    model.generation_config = GenerationConfig(eos_token_id=shipped.eos_token_id, pad_token_id=0)
    input_ids = torch.tensor([prompt], device=model.device)
    try:
        return model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=max_tokens,
            do_sample=False,
            return_dict_in_generate=True,
            **options,
        )
    finally:
        model.generation_config = shipped
