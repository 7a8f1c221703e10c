"""For each architecture, the options of the Transformers config that a GGUF file was made from."""

from typing import Any

from minipaged import checks
from minipaged.loading.gguf.rope import (
    DIVISORS,
    context_length,
    read_rope,
    scaled_rope,
    share,
    two_ropes,
)
from minipaged.loading.gguf.settings import Settings

Options = dict[str, Any]

MOST_HEADS, LARGEST_HEAD, MOST_EXPERTS = 1024, 4096, 4096
KV_HEADS, WIDTH = "attention.head_count_kv", "feed_forward_length"
EPSILON = "attention.layer_norm_rms_epsilon"
WINDOW, WINDOWED = "attention.sliding_window", "attention.sliding_window_pattern"
ATTENTION_BIAS = r"attn_(q|qkv|output)\.bias"
SIGMOID = 2  # as an expert_gating_func


def gpt2(settings: Settings) -> Options:
    options = _common(settings)
    settings.require(KV_HEADS, options["num_attention_heads"])
    settings.integer(WIDTH, 1)  # it is written as four times the hidden size, whatever the truth
    return options | {
        "model_type": "gpt2",
        "max_position_embeddings": settings.matrix_shape("position_embd.weight")[0],
        "n_inner": settings.matrix_shape("blk.0.ffn_up.weight")[0],
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
    }


def llama(settings: Settings) -> Options:
    """Mistral's models too."""
    options = _llama_like(settings)
    window = settings.integer(WINDOW, 0, low=0) or None
    if beta := settings.number("attention.temperature_scale", 0):  # Transformers' code runs it
        rope = options["rope_parameters"]
        checks.one_of(f"{settings.prefix}rope.scaling.type", rope["rope_type"], ["yarn"])
        rope["llama_4_scaling_beta"] = beta
        return options | {"model_type": "ministral3", "sliding_window": window}
    if window or settings.architecture == "mistral3":
        return options | {"model_type": "mistral", "sliding_window": window}
    return options | {
        "model_type": "llama",
        "attention_bias": settings.has_tensor(ATTENTION_BIAS),
        "mlp_bias": settings.has_tensor(r"ffn_up\.bias"),
    }


def qwen(settings: Settings) -> Options:
    options = _llama_like(settings) | {"model_type": settings.architecture}
    if WINDOWED in settings:
        options |= {"use_sliding_window": True, **_windows(settings)}
    return options | {"attention_bias": settings.has_tensor(ATTENTION_BIAS)}


def qwen35(settings: Settings) -> Options:
    interval = settings.integer("full_attention_interval", 4)
    recurrent = [(layer + 1) % interval > 0 for layer in range(settings.layers)]
    if "attention.recurrent_layers" in settings:
        recurrent = settings.flags("attention.recurrent_layers")
    if settings.has_tensor(DIVISORS):
        raise ValueError(f"This architecture has no place for tensor {DIVISORS!r}.")
    size, heads = _head_size(settings), settings.integer("ssm.time_step_rank", high=MOST_HEADS)
    turning = share(settings.integer("rope.dimension_count", size, 2, size), size)
    options = _common(settings) | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "num_key_value_heads": _kv_heads(settings, [not each for each in recurrent]),
        "head_dim": size,
        "attention_bias": settings.has_tensor(ATTENTION_BIAS),
        "rms_norm_eps": settings.number(EPSILON),
        "rope_parameters": scaled_rope(settings) | {"partial_rotary_factor": turning},
        "partial_rotary_factor": turning,
        "linear_conv_kernel_dim": settings.integer("ssm.conv_kernel"),
        "linear_num_key_heads": settings.integer("ssm.group_count", high=MOST_HEADS),
        "linear_key_head_dim": settings.integer("ssm.state_size", high=LARGEST_HEAD),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": settings.integer("ssm.inner_size") // heads,
    }
    if settings.architecture == "qwen35":
        return options | {"intermediate_size": _width(settings)}
    settings.get(WIDTH, 0)  # no layer is dense
    shared = {"shared_expert_intermediate_size": _width(settings, f"expert_shared_{WIDTH}")}
    return options | _experts(settings) | shared | {"model_type": "qwen3_5_moe_text"}


def lfm2(settings: Settings) -> Options:
    options = _lfm(settings)
    options["rope_parameters"] = read_rope(settings, options["head_dim"])
    if settings.architecture == "lfm2":
        return options | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False}
    settings.require("expert_gating_func", SIGMOID)
    settings.require("expert_weights_norm", True)
    return options | {
        "model_type": "lfm2_moe",
        **_experts(settings),
        "num_dense_layers": settings.integer("leading_dense_block_count", 0, low=0),
        "use_expert_bias": settings.has_tensor("exp_probs_b"),
        "routed_scaling_factor": settings.number("expert_weights_scale", 0) or 1.0,
    }


def lfm3(settings: Settings) -> Options:
    options, windows = _lfm(settings), _windows(settings)
    kinds = zip(options["layer_types"], windows["layer_types"], strict=True)
    return options | {
        "model_type": "lfm3",
        "layer_types": [kind if kind == "conv" else attention for kind, attention in kinds],
        "sliding_window": windows["sliding_window"],
        "rope_parameters": two_ropes(settings, options["head_dim"]),
        "attention_bias": settings.has_tensor(ATTENTION_BIAS),
        "use_sandwich_norm": settings.has_tensor("post_ffw_norm"),
        "use_attention_gate": settings.has_tensor("attn_gate"),
    }


def gemma4(settings: Settings) -> Options:
    options, windowed = _common(settings) | _windows(settings), settings.flags(WINDOWED)
    if windowed[-1] or not any(windowed):  # Transformers would change the last one's type
        raise ValueError("It must have layers with a window, and end with one that has none.")
    full = [layer for layer, has_window in enumerate(windowed) if not has_window]
    size, full_size = _head_size(settings, "_swa"), _head_size(settings)
    settings.require("rope.dimension_count_swa", size)
    full_kv_heads = _kv_heads(settings, [not each for each in windowed])
    shared = settings.integer("attention.shared_kv_layers", 0, 0, settings.layers - 1)
    widths = settings.per_layer(WIDTH)  # the layers that share K/V may be twice as wide
    own = widths[: settings.layers - shared]
    if widths[len(own) :] not in ([own[0]] * shared, [2 * own[0]] * shared):
        checks.reject(settings.prefix + WIDTH, "the same, or twice that with shared K/V", widths)
    options |= {
        "model_type": "gemma4_text",
        "head_dim": size,
        "num_key_value_heads": _kv_heads(settings, windowed),
        "per_layer_config": {
            layer: {"head_dim": full_size, "num_key_value_heads": full_kv_heads} for layer in full
        },
        "attention_bias": settings.has_tensor(ATTENTION_BIAS),
        "attention_k_eq_v": not settings.has_tensor(rf"^blk\.{full[0]}\.attn_(v|qkv)\."),
        "num_kv_shared_layers": shared,
        "intermediate_size": settings.same(WIDTH, own),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "rms_norm_eps": settings.number(EPSILON),
        "rope_parameters": two_ropes(settings, full_size),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": settings.integer("embedding_length_per_layer_input", 0, 0),
    }
    if options["hidden_size_per_layer_input"]:
        rows, _ = settings.matrix_shape("per_layer_token_embd.weight")
        options["vocab_size_per_layer_input"] = rows
    if settings.has_tensor("ffn_gate_inp"):
        return options | _experts(settings, "top_k_experts") | {"enable_moe_block": True}
    settings.get(f"expert_{WIDTH}", 0)  # a dense model's config may have one
    return options


def _common(settings: Settings) -> Options:
    vocab_size, hidden_size = settings.matrix_shape("token_embd.weight")
    settings.require("embedding_length", hidden_size)
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": _heads(settings),
        "max_position_embeddings": context_length(settings),
        "tie_word_embeddings": not settings.has_tensor(r"^output\.weight"),
    }


def _llama_like(settings: Settings) -> Options:
    size = _head_size(settings)
    return _common(settings) | {
        "num_key_value_heads": _kv_heads(settings, [True] * settings.layers),
        "head_dim": size,
        "intermediate_size": _width(settings),
        "rms_norm_eps": settings.number(EPSILON),
        "rope_parameters": read_rope(settings, size),
    }


def _lfm(settings: Settings) -> Options:
    attends = [heads > 0 for heads in settings.per_layer(KV_HEADS)]
    return _common(settings) | {
        "layer_types": ["full_attention" if each else "conv" for each in attends],
        "num_key_value_heads": _kv_heads(settings, attends),
        "head_dim": _head_size(settings),
        "intermediate_size": _width(settings),
        "norm_eps": settings.number(EPSILON),
        "conv_L_cache": settings.integer("shortconv.l_cache"),
        "conv_bias": settings.has_tensor(r"shortconv\.conv\.bias"),
    }


def _heads(settings: Settings) -> int:
    return settings.integer("attention.head_count", high=MOST_HEADS)


def _kv_heads(settings: Settings, chosen_layers: list[bool]) -> int:
    pairs = zip(settings.per_layer(KV_HEADS, _heads(settings)), chosen_layers, strict=True)
    return settings.same(KV_HEADS, [heads for heads, is_chosen in pairs if is_chosen])


def _head_size(settings: Settings, suffix: str = "") -> int:
    usual = settings.integer("embedding_length") // _heads(settings)
    size = settings.integer(f"attention.key_length{suffix}", usual, 2, LARGEST_HEAD)
    settings.require(f"attention.value_length{suffix}", size)
    return size


def _width(settings: Settings, key: str = WIDTH) -> int:
    return settings.same(key, settings.per_layer(key))


def _windows(settings: Settings) -> Options:
    kinds = ["sliding_attention" if each else "full_attention" for each in settings.flags(WINDOWED)]
    return {"layer_types": kinds, "sliding_window": settings.integer(WINDOW)}


def _experts(settings: Settings, top_k: str = "num_experts_per_tok") -> Options:
    return {
        "num_experts": settings.integer("expert_count", high=MOST_EXPERTS),
        top_k: settings.integer("expert_used_count"),
        "moe_intermediate_size": _width(settings, f"expert_{WIDTH}"),
    }
