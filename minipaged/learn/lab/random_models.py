"""A small model of a family whose real weights are too large for a lesson."""

from typing import Any

import torch


def random_lfm2(num_experts: int = 0) -> Any:
    """Transformers' LFM2 with seeded weights. With no experts, each layer has a plain MLP."""
    from transformers import AutoConfig, AutoModelForCausalLM

    layer_types = ["conv", "conv", "full_attention", "conv"]
    config = AutoConfig.for_model(
        "lfm2_moe",
        vocab_size=1000,
        hidden_size=64,
        intermediate_size=96,
        moe_intermediate_size=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        num_dense_layers=0 if num_experts else len(layer_types),
        num_experts=num_experts,
        num_experts_per_tok=2,
        tie_word_embeddings=False,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    # At the default scale a random model repeats one token, and any engine would match it.
    for name, weight in model.state_dict().items():
        weight.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
    return model.requires_grad_(False)
