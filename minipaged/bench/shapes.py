"""Models of well-known shapes, with random weights: `python -m minipaged.bench.shapes NAME DIR`."""

from pathlib import Path
from typing import Any

import torch
import typer

from minipaged import checks


def decoder(
    family: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **more: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "architectures": [f"{family.title()}ForCausalLM"],  # vLLM chooses its model code by this
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        **more,
    }


_QWEN: dict[str, Any] = {"vocab_size": 151936, "tie_word_embeddings": True}
SHAPES = {
    "Qwen3-0.6B": decoder("qwen3", 28, 1024, 3072, 16, 8, head_dim=128, **_QWEN),
    "Qwen2.5-1.5B": decoder("qwen2", 28, 1536, 8960, 12, 2, **_QWEN),
    "Llama-3-8B": decoder("llama", 32, 4096, 14336, 32, 8, vocab_size=128256),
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
