"""Changing a saved checkpoint as people's tools do, and tiny multimodal models."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support.harness import assert_matches_hf, harsh_llm
from support.tiny import FAMILIES, HYBRIDS, OTHERS, VOCAB_SIZE, random_ids

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 72, "patch_size": 2, "num_position_embeddings": 4}
# For each multimodal family: its text model, and its other parts.
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", {"vision_config": _VISION | {"num_key_value_heads": 2}}),
    "gemma4_unified": ("gemma4_unified_text", {}),
    "lfm2_vl": ("lfm2", {"vision_config": _VISION, "projector_hidden_size": 8}),
    "lfm3_vl": ("lfm3", {"vision_config": _VISION, "projector_hidden_size": 8}),
    "llava": ("llama", {"vision_config": _VISION}),
    "mistral3": ("ministral3", {"vision_config": _VISION}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_VISION}),
}


def tiny_multimodal(family, tied=False):
    text_family, parts = MULTIMODAL[family]
    text = (FAMILIES | HYBRIDS | OTHERS)[text_family] | {"model_type": text_family}
    text |= {"vocab_size": VOCAB_SIZE, "bos_token_id": None, "eos_token_id": None}
    # The two configs disagree about tying, as Mistral's do.
    text |= {"tie_word_embeddings": not tied and family != "llava"}
    parts = json.loads(json.dumps(parts))  # a config changes what it is given
    config = AutoConfig.for_model(family, text_config=text, tie_word_embeddings=tied, **parts)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def edit_weights(folder, edit, name="model.safetensors"):
    """`edit` changes the dict of tensors in place."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    edit(tensors)
    save_file(tensors, folder / name, {"format": "pt"})


def rename_weights(folder, rename, name="model.safetensors"):
    def edit(tensors):
        renamed = {rename(key): tensors.pop(key) for key in list(tensors)}
        tensors.update(renamed)

    edit_weights(folder, edit, name)


def assert_loads_as(folder, model, **options):
    llm = harsh_llm(folder, skip_tokenizer_init=True, **options)
    assert_matches_hf(llm, model, [random_ids(20)], 8)
