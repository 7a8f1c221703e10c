"""Models of well-known shapes, with random weights: `python -m minipaged.bench.shapes NAME DIR`."""

from pathlib import Path
from typing import Any

import torch
import typer

from minipaged import checks


def decoder(
    family: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **more: Any
) -> dict[str, Any]:
    name = family.removesuffix("_text").title().replace("_Moe", "Moe")
    return {
        "model_type": family,
        "architectures": [f"{name}ForCausalLM"],  # vLLM chooses its model code by this
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        **more,
    }


_QWEN: dict[str, Any] = {"vocab_size": 151936, "tie_word_embeddings": True}
_QWEN3_5: dict[str, Any] = {"linear_num_value_heads": 16, "tie_word_embeddings": True}
_LFM2_LAYERS = ["conv", "conv", "full_attention", "conv"] * 2
_QWEN3_MOE: dict[str, Any] = {"head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128}
_GEMMA4: dict[str, Any] = {
    "num_kv_shared_layers": 18,
    "hidden_size_per_layer_input": 0,
    "vocab_size": 1024,
    "max_position_embeddings": 131072,
}
SHAPES = {
    "Qwen3-0.6B": decoder("qwen3", 28, 1024, 3072, 16, 8, head_dim=128, **_QWEN),
    "Qwen2.5-1.5B": decoder("qwen2", 28, 1536, 8960, 12, 2, **_QWEN),
    "Llama-3-8B": decoder("llama", 32, 4096, 14336, 32, 8, vocab_size=128256),
    "Gemma-3-1B": decoder("gemma3_text", 26, 1152, 6912, 4, 1, vocab_size=262144),
    "Qwen3-30B-A3B-layer": decoder("qwen3_moe", 1, 2048, 6144, 32, 4, **_QWEN3_MOE),
    "Qwen3.5-0.8B": decoder("qwen3_5_text", 24, 1024, 3584, 8, 2, **_QWEN3_5),
    # The first 8 of its 24 layers, so that it fits in memory beside a peer.
    "LFM2-8B-A1B-third": decoder("lfm2_moe", 8, 2048, 7168, 32, 8, layer_types=_LFM2_LAYERS),
    # Its K/V as in the real model. What is not attention is far smaller.
    "Gemma-4-E4B-attention": decoder("gemma4_text", 42, 64, 64, 2, 2, **_GEMMA4),
}


def main(name: str, folder: Path) -> None:
    """Save a model in bfloat16, with no tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    checks.one_of("The shape", name, SHAPES)
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty.")
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[name])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
