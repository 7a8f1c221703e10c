"""Tiny random models and tokenizers, made on the spot."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 263  # no multiple of any vector width

_LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 640,
}
FAMILIES = {
    "gpt2": {"n_embd": 72, "n_head": 3, "n_layer": 2, "n_positions": 640},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 8},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    "qwen3": _LLAMA | {"head_dim": 24, "tie_word_embeddings": True},
}
# Of those, the ones with no window. Each has one block table.
PLAIN = ["gpt2", "llama", "qwen3"]
_GEMMA4 = _LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 6,
    "head_dim": 16,
    "global_head_dim": 40,
    "attention_k_eq_v": True,
    "tie_word_embeddings": False,  # or it only repeats its last token
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 20.0,
    "use_bidirectional_attention": "vision",
}
_EXPERTS = {"num_experts": 7, "moe_intermediate_size": 20}
_QWEN3_5 = _LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 36,
}
_LFM = _LLAMA | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# Our own definitions whose layers keep different things.
HYBRIDS = {
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    }
    | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "use_double_wide_mlp": True}
    | {"vocab_size_per_layer_input": VOCAB_SIZE, "enable_moe_block": True, "top_k_experts": 2}
    | _EXPERTS,
    "gemma4_unified_text": _GEMMA4,
    "lfm2": _LFM | {"block_multiple_of": 10},
    "lfm2_moe": _LFM | _EXPERTS | {"num_experts_per_tok": 3, "num_dense_layers": 1},
    "lfm3": _LFM
    | {"num_hidden_layers": 5, "head_dim": 16, "sliding_window": 7, "pad_token_id": None}
    | {"layer_types": ["conv", "sliding_attention", "full_attention", "conv", "sliding_attention"]},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | _EXPERTS
    | {"num_experts_per_tok": 3, "shared_expert_intermediate_size": 28},
}
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0}
_MINISTRAL_ROPE |= {"original_max_position_embeddings": 10, "llama_4_scaling_beta": 0.3}
# Those that run on Transformers' own code.
OTHERS = {
    "gemma": _LLAMA | {"head_dim": 16},
    "gemma3_text": _LLAMA
    | {
        "head_dim": 16,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 9,
        "final_logit_softcapping": 20.0,
    },
    "ministral3": _LLAMA | {"head_dim": 16, "rope_parameters": _MINISTRAL_ROPE},
    "phi3": _LLAMA | {"sliding_window": 9, "pad_token_id": None},
    "gpt_neox": {key: value for key, value in _LLAMA.items() if "key_value" not in key},
    "opt": {"hidden_size": 72, "ffn_dim": 100, "num_hidden_layers": 2, "num_attention_heads": 6}
    | {"word_embed_proj_dim": 40, "init_std": 0.3},
    "olmo2": _LLAMA,
    "granite": _LLAMA
    | {"attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 2.0},
    "granitemoehybrid": _LLAMA
    | {"layer_types": ["attention"] * 2, "mamba_n_heads": 4, "position_embedding_type": "rope"}
    | {"num_local_experts": 0, "shared_intermediate_size": 100},
    "mixtral": _LLAMA | {"num_local_experts": 4, "sliding_window": 10},
    "qwen3_moe": _LLAMA | _EXPERTS | {"num_experts_per_tok": 3, "norm_topk_prob": True},
    "olmoe": _LLAMA | {"num_experts": 5, "num_experts_per_tok": 2, "pad_token_id": None},
    "olmo3": _LLAMA | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
}


def tiny_model(family, **overrides):
    """At the default scale a random model repeats one token, and any engine would match it."""
    common = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.3}
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(
        family,
        **common
        | no_special_tokens
        | (FAMILIES | HYBRIDS | OTHERS).get(family, _LLAMA)
        | overrides,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # biases and norm weights start as zeros and ones
                parameter += 0.3 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith(("layer_scalar", "expert_bias")):  # buffers, of ones and of zeros
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("A_log"):  # or a state would forget all within a token
                tensor -= 5
        if family == "gpt2":  # its head is tied, so it echoes its input unless positions weigh in
            model.transformer.wpe.weight *= 20
    return model


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def byte_tokenizer():
    """One token a byte, so that every non-ASCII character spans tokens. It adds a start token."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'ghost' %}{{ raise_exception('no ghosts') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
