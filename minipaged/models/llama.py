"""Llama, and the families that differ from it in details: Mistral, Qwen2 and Qwen3."""

from typing import Any

from minipaged import checks
from minipaged.models.base import ModelShape, read_activation
from minipaged.models.rope import rope_frequencies
from minipaged.models.splits import ColumnParallel, PerHead, Plan, Replicated, RowParallel
from minipaged.models.weights import Weights
from minipaged_kernels import Array, Batch, KVCache, zeros_like


class Llama:
    @staticmethod
    def read_shape(config: Any) -> ModelShape:
        """Refuse, before any weights are fetched, what could not be computed exactly."""
        shape = ModelShape.from_config(config)
        rope_frequencies(config, shape.head_size)
        read_activation(config, "hidden_act")
        return shape.with_windows([sliding_window(config, index) for index in range(shape.layers)])

    def __init__(self, config: Any, weights: Weights) -> None:
        self.shape = shape = self.read_shape(config)
        self.backend = weights.backend
        self.eps = float(config.rms_norm_eps)
        frequencies, self.rope_scale = rope_frequencies(config, shape.head_size)
        self.frequencies = self.backend.array(frequencies)
        self.embedding, self.head = weights.embedding_and_head("embed_tokens", config)
        self.layers = [LlamaLayer(config, shape, weights, index) for index in range(shape.layers)]
        self.norm = weights.vector("norm.weight", shape.hidden_size)

    def forward(self, batch: Batch, caches: list[KVCache]) -> Array:
        # `x` is what the last block wants to add to the residual stream. The next norm adds it.
        residual = self.embedding.lookup(batch.token_ids)  # [tokens, hidden]
        x = zeros_like(residual)
        rotation = self.backend.rotation(batch.positions, self.frequencies, self.rope_scale)
        for index, layer in enumerate(self.layers):
            x = layer.forward(residual, x, rotation, caches[index], batch.for_layer(index))
        return self.backend.add_rms_norm(residual, x, self.norm, self.eps)


class LlamaLayer:
    def __init__(self, config: Any, shape: ModelShape, weights: Weights, index: int) -> None:
        self.backend = weights.backend
        self.eps = float(config.rms_norm_eps)
        self.scale = shape.head_size**-0.5
        self.window = sliding_window(config, index)
        self.activation = read_activation(config, "hidden_act")

        family = config.model_type
        out_bias = family in ("llama", "qwen3") and config.attention_bias
        qkv_bias = family == "qwen2" or out_bias
        mlp_bias = family == "llama" and config.mlp_bias
        hidden, inner = shape.hidden_size, config.intermediate_size
        q, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size

        # Matrices with the same input are stacked, so that one matmul does the work of all.
        layer = weights.under(f"layers.{index}.")
        attention, mlp = layer.under("self_attn."), layer.under("mlp.")
        self.attention_norm = layer.vector("input_layernorm.weight", hidden)
        self.qkv = attention.linear({"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, qkv_bias)
        self.out = attention.linear({"o_proj": hidden}, q, out_bias)
        self.mlp_norm = layer.vector("post_attention_layernorm.weight", hidden)
        self.gate_up = mlp.linear({"gate_proj": inner, "up_proj": inner}, hidden, mlp_bias)
        self.down = mlp.linear({"down_proj": hidden}, inner, mlp_bias)
        self.qk_norm = None
        if family == "qwen3":
            heads = {"q_norm.weight": shape.heads, "k_norm.weight": shape.kv_heads}
            self.qk_norm = attention.repeated_vectors(heads, shape.head_size)

    def forward(
        self, residual: Array, x: Array, rotation: Array, cache: KVCache, batch: Batch
    ) -> Array:
        ops = self.backend
        qkv = self.qkv(ops.add_rms_norm(residual, x, self.attention_norm, self.eps))
        if self.qk_norm is not None:
            ops.norm_heads(qkv, self.qk_norm, self.eps)
        # Only these two lines know that the rows belong to different sequences.
        queries = ops.write_cache(qkv, cache, batch, rotation)
        x = self.out(ops.attention(queries, cache, batch, self.scale, self.window))

        gate_up = self.gate_up(ops.add_rms_norm(residual, x, self.mlp_norm, self.eps))
        return self.down(ops.activate(gate_up, self.activation, gated=True))


def sliding_window(config: Any, layer: int) -> int | None:
    """Mistral has one window for all layers, Qwen lists which layers have it, Llama has none."""
    window = getattr(config, "sliding_window", None)
    if config.model_type == "llama":
        if window is not None and window < config.max_position_embeddings:
            # Transformers would apply it to the cache but not to the prompt.
            raise ValueError("sliding_window is not supported with model_type 'llama'.")
        return None
    if config.model_type == "mistral":
        if getattr(config, "layer_types", None):  # Transformers reads that as another family
            raise ValueError("layer_types is not supported with model_type 'mistral'.")
    else:
        kind = config.layer_types[layer]
        checks.one_of("The model's layer_types", kind, ["full_attention", "sliding_attention"])
        if kind == "full_attention":
            return None
    return None if window is None else checks.integer("sliding_window", window, 1)


# Only tensor parallelism reads this: see parallel/shards.py.
TENSOR_PARALLEL_PLAN: Plan = {
    "embed_tokens": Replicated(),
    "layers.*.input_layernorm": Replicated(),
    "layers.*.self_attn.q_proj": ColumnParallel(by="heads"),
    "layers.*.self_attn.k_proj": ColumnParallel(by="heads"),
    "layers.*.self_attn.v_proj": ColumnParallel(by="heads"),
    "layers.*.self_attn.q_norm": PerHead(),
    "layers.*.self_attn.k_norm": PerHead(),
    "layers.*.self_attn.o_proj": RowParallel(by="heads"),
    "layers.*.post_attention_layernorm": Replicated(),
    "layers.*.mlp.gate_proj": ColumnParallel(by="units"),
    "layers.*.mlp.up_proj": ColumnParallel(by="units"),
    "layers.*.mlp.down_proj": RowParallel(by="units"),
    "norm": Replicated(),
    "lm_head": Replicated(),
}
