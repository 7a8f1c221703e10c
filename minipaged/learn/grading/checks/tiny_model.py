"""A random model small enough to run in every check, on lesson 0's `Decoder`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from minipaged.learn.course.assembly import Assembly
from minipaged.learn.grading.check import Draw
from minipaged.learn.lab.decoder import Job

VOCABULARY, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 10, 12, 20, 2, 6, 2, 4
# The first two begin alike. Together they overflow a pool of eight blocks of 3.
JOBS = [Job([1, 2, 3, 4, 5, 6, 7], 8), Job([1, 2, 3, 4, 9], 9, 1), Job([8, 0], 8, 2)]


def tiny_model(assembly: Assembly) -> Any:
    draw, q_size, kv_size = Draw(0), HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    shapes: dict[str, tuple[int, ...]] = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (q_size, HIDDEN),
        "self_attn.k_proj": (kv_size, HIDDEN),
        "self_attn.v_proj": (kv_size, HIDDEN),
        "self_attn.o_proj": (HIDDEN, q_size),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
    }
    shapes = {
        f"model.layers.{n}.{name}": size for n in range(LAYERS) for name, size in shapes.items()
    }
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, HIDDEN))
    shapes["model.norm"] = (HIDDEN,)
    weights = {f"{name}.weight": draw.tensor(*size) * 0.6 for name, size in shapes.items()}
    config = SimpleNamespace(
        model_type="llama",
        hidden_act="silu",
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_SIZE,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 50.0},
        max_position_embeddings=40,
    )
    no_end = SimpleNamespace(eos_token_id=[])
    hf = SimpleNamespace(config=config, generation_config=no_end, state_dict=weights.copy)
    model = assembly.lesson(0).Decoder(hf)
    model.hf = hf
    return model


def tiny_hybrid() -> Any:
    """What lesson 13's `ExpertDecoder` takes from an LFM2: one convolution, and one attention."""
    experts, head_size = 4, HIDDEN // HEADS
    in_a_layer: dict[str, tuple[int, ...]] = {
        "operator_norm.weight": (HIDDEN,),
        "ffn_norm.weight": (HIDDEN,),
        "conv.in_proj.weight": (3 * HIDDEN, HIDDEN),
        "conv.conv.weight": (HIDDEN, 1, 3),
        "conv.out_proj.weight": (HIDDEN, HIDDEN),
        **{f"self_attn.{name}_proj.weight": (HIDDEN, HIDDEN) for name in ("q", "k", "v", "out")},
        **{f"self_attn.{name}_layernorm.weight": (head_size,) for name in "qk"},
        "feed_forward.gate.weight": (experts, HIDDEN),
        "feed_forward.expert_bias": (experts,),
        "feed_forward.experts.gate_up_proj": (experts, 2 * INNER, HIDDEN),
        "feed_forward.experts.down_proj": (experts, HIDDEN, INNER),
    }
    shapes = {f"model.layers.{n}.{name}": size for n in (0, 1) for name, size in in_a_layer.items()}
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, HIDDEN))
    shapes["model.embedding_norm.weight"] = (HIDDEN,)
    draw = Draw(0)
    weights = {name: draw.tensor(*size) * 0.6 for name, size in shapes.items()}
    config = SimpleNamespace(
        layer_types=["conv", "full_attention"],
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        num_experts_per_tok=2,
        conv_L_cache=3,
        norm_eps=1e-5,
        rope_parameters={"rope_theta": 50.0},
        max_position_embeddings=40,
    )
    return SimpleNamespace(config=config, state_dict=weights.copy)


def generate_in(lesson: int, **options: Any) -> Callable[[Assembly], list[list[int]]]:
    """For `Check.generate`: the tokens that this lesson's `generate` gets from the tiny model."""
    return lambda assembly: (
        assembly.lesson(lesson).generate(tiny_model(assembly), JOBS, **options).outputs
    )


generate_with_preemption = generate_in(5, budget=4, num_blocks=8, block_size=3)
