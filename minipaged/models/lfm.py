"""LFM2, dense or with experts, and LFM3. Most layers are a short convolution."""

from dataclasses import replace
from typing import Any

from minipaged import checks
from minipaged.models.attention import Attention
from minipaged.models.base import ModelShape, read_layer_types
from minipaged.models.layer_memory import KV, LayerMemory, State
from minipaged.models.mlp import MLP, MixtureOfExperts, MLPShape, Names, check_top_k
from minipaged.models.rope import rope_frequencies
from minipaged.models.weights import Weights
from minipaged_kernels import Activation, Array, Batch, StateCache, zeros_like

MLP_NAMES = Names(gate="w1", up="w3", down="w2")


class LFM:
    @staticmethod
    def read_shape(config: Any) -> ModelShape:
        shape = ModelShape.from_config(config)
        taps = checks.integer("conv_L_cache", config.conv_L_cache, 1)
        memories: dict[str, LayerMemory] = {
            "conv": State((taps - 1) * shape.hidden_size),
            "full_attention": KV(shape.kv_heads, shape.head_size),
        }
        if config.model_type == "lfm3" and config.sliding_window is not None:
            window = checks.integer("sliding_window", config.sliding_window, 1)
            memories["sliding_attention"] = KV(shape.kv_heads, shape.head_size, window)
        if config.model_type == "lfm2_moe":
            check_top_k(config, "num_experts_per_tok")
        kinds = read_layer_types(config, memories)
        ropes(config, shape)
        return replace(shape, per_layer=tuple(memories[kind] for kind in kinds))

    def __init__(self, config: Any, weights: Weights) -> None:
        self.shape = shape = self.read_shape(config)
        self.backend, self.eps = weights.backend, float(config.norm_eps)
        self.ropes = {
            kind: (self.backend.array(frequencies), scale)
            for kind, (frequencies, scale) in ropes(config, shape).items()
        }
        self.embedding, self.head = weights.embedding_and_head("embed_tokens", config)
        self.layers = [LFMLayer(config, shape, weights, index) for index in range(shape.layers)]
        self.norm = weights.vector("embedding_norm.weight", shape.hidden_size)

    def forward(self, batch: Batch, caches: list[Any]) -> Array:
        ops, residual = self.backend, self.embedding.lookup(batch.token_ids)  # [tokens, hidden]
        x = zeros_like(residual)
        rotations = {
            kind: ops.rotation(batch.positions, *rope) for kind, rope in self.ropes.items()
        }
        for index, layer in enumerate(self.layers):
            rotation = rotations.get(layer.kind)
            x = layer.forward(residual, x, rotation, caches[index], batch.for_layer(index))
        return ops.add_rms_norm(residual, x, self.norm, self.eps)


class LFMLayer:
    def __init__(self, config: Any, shape: ModelShape, weights: Weights, index: int) -> None:
        self.backend, self.eps = weights.backend, float(config.norm_eps)
        self.kind, memory = config.layer_types[index], shape.memories[index]
        layer, hidden = weights.under(f"layers.{index}."), shape.hidden_size
        self.mixer_norm = layer.vector("operator_norm.weight", hidden)
        self.mixer: Attention | ShortConvolution
        if isinstance(memory, KV):
            self.mixer = attention(config, shape, layer.under("self_attn."), memory.window)
        else:
            self.mixer = ShortConvolution(config, layer.under("conv."))
        self.mlp_norm = layer.vector("ffn_norm.weight", hidden)
        self.mlp = feed_forward(config, layer.under("feed_forward."), index)
        self.after_mixer = self.after_mlp = None
        if config.model_type == "lfm3" and config.use_sandwich_norm:
            self.after_mixer = layer.vector("post_operator_norm.weight", hidden)
            self.after_mlp = layer.vector("post_ffn_norm.weight", hidden)

    def forward(
        self, residual: Array, x: Array, rotation: Array, cache: Any, batch: Batch
    ) -> Array:
        ops = self.backend
        x = ops.add_rms_norm(residual, x, self.mixer_norm, self.eps)
        x = self._normed(self.mixer(x, rotation, cache, batch), self.after_mixer)
        x = ops.add_rms_norm(residual, x, self.mlp_norm, self.eps)
        return self._normed(self.mlp(x), self.after_mlp)

    def _normed(self, x: Array, weight: Array | None) -> Array:
        return x if weight is None else self.backend.rms_norm(x, weight, self.eps)


class ShortConvolution:
    """A convolution over the last few tokens, with a gate before it and a gate after."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self.backend, hidden, has_bias = weights.backend, config.hidden_size, config.conv_bias
        whole = weights.take_matrix("in_proj.weight", 3 * hidden, hidden)
        matrices = [whole.narrow(0, part * hidden, hidden) for part in range(3)]
        biases = weights.take("in_proj.bias", 3 * hidden).chunk(3) if has_bias else [None] * 3
        self.gate_before, self.gate_after, self.value = map(self.backend.linear, matrices, biases)
        self.conv = weights.convolution("conv", hidden, config.conv_L_cache, has_bias)
        self.out = weights.linear({"out_proj": hidden}, hidden, has_bias)

    def __call__(self, x: Array, rotation: None, cache: StateCache, batch: Batch) -> Array:
        ops = self.backend
        inputs = ops.gate(self.value(x), self.gate_before(x), Activation.IDENTITY)
        mixed = ops.causal_conv(inputs, *self.conv, cache, batch)
        return self.out(ops.gate(mixed, self.gate_after(x), Activation.IDENTITY))


def attention(config: Any, shape: ModelShape, weights: Weights, window: int | None) -> Attention:
    is_lfm3 = config.model_type == "lfm3"
    norm, out = ("norm", "o_proj") if is_lfm3 else ("layernorm", "out_proj")
    hidden, has_bias, gate = shape.hidden_size, is_lfm3 and config.attention_bias, None
    q, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    if is_lfm3 and config.use_attention_gate:  # Transformers reads either name
        name = "g_proj" if "g_proj.weight" in weights else "gate_proj"
        matrix = weights.take(f"{name}.weight", shape.heads, hidden)
        gate = weights.backend.linear(matrix, in_floats=True)
    heads = {f"q_{norm}.weight": shape.heads, f"k_{norm}.weight": shape.kv_heads}
    return Attention(
        backend=weights.backend,
        qkv=weights.linear({"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, has_bias),
        head_norms=weights.repeated_vectors(heads, shape.head_size),
        eps=float(config.norm_eps),
        scale=shape.head_size**-0.5,
        window=window,
        gate=gate,
        out=weights.linear({out: hidden}, q, has_bias),
    )


def feed_forward(config: Any, weights: Weights, index: int) -> MLP | MixtureOfExperts:
    shape = MLPShape(config.hidden_size, dense_width(config), Activation.SILU, MLP_NAMES)
    if config.model_type != "lfm2_moe" or index < config.num_dense_layers:
        return MLP(weights, shape)
    count = config.num_experts
    return MixtureOfExperts(
        weights,
        shape._replace(inner=config.moe_intermediate_size),
        weights.take("gate.weight", count, config.hidden_size),
        config.num_experts_per_tok,
        uses_sigmoid=True,
        normalises=bool(config.norm_topk_prob),
        bias=weights.take("expert_bias", count) if config.use_expert_bias else 0.0,
        scales=config.routed_scaling_factor,
    )


def dense_width(config: Any) -> int:
    """LFM2's config may give the width of an ungated MLP with as many weights."""
    width = config.intermediate_size
    if config.model_type == "lfm2" and config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if config.block_ffn_dim_multiplier is not None:
            width = int(config.block_ffn_dim_multiplier * width)
            width += -width % config.block_multiple_of
    return width


def ropes(config: Any, shape: ModelShape) -> dict[str, tuple[Any, float]]:
    """By the type of layer. Only in LFM3 do they differ."""
    return {
        kind: rope_frequencies(
            config, shape.head_size, kind if config.model_type == "lfm3" else None
        )
        for kind in sorted(set(config.layer_types) - {"conv"})
    }
