"""For each architecture, GGUF's names for tensors, and Transformers'.

A layer's go without their number. ".weight" and ".bias" carry over, unless a name here has one.
"""

_ENDS = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
_ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_MATRICES = ("gate", "up", "down")
_MLP = {f"ffn_{name}": f"mlp.{name}_proj" for name in _MATRICES}

GPT2 = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}

_DECODER = _ENDS | _ATTENTION | _MLP | {"attn_norm": "input_layernorm"}
LLAMA = _DECODER | {"ffn_norm": "post_attention_layernorm"}
QWEN3 = LLAMA | _HEAD_NORMS

QWEN35 = {
    **_DECODER,
    **_HEAD_NORMS,
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
QWEN35_MOE = {
    **QWEN35,
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_exps": f"mlp.experts.{{expert}}.{name}_proj" for name in _MATRICES},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _MATRICES},
}

_LFM_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
_LFM = {
    **_ENDS,
    **_ATTENTION,
    "output_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{name}": f"feed_forward.{w}" for name, w in _LFM_MATRICES.items()},
}
LFM2 = _LFM | {
    "token_embd_norm": "embedding_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
}
LFM2_MOE = LFM2 | {
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{
        f"ffn_{name}_exps": f"feed_forward.experts.{{expert}}.{w}"
        for name, w in _LFM_MATRICES.items()
    },
}
LFM3 = {
    **_LFM,
    **_HEAD_NORMS,
    "attn_gate": "self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}

GEMMA4 = {
    **_DECODER,
    **_HEAD_NORMS,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "layer_output_scale.weight": "layer_scalar",
    # Embeddings for each layer
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    # Experts
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{name}_exps": f"experts.{{expert}}.{name}_proj" for name in _MATRICES},
}
