"""Gemma 4: mostly windowed layers, of which the last may share K/V; embeddings for each layer;
and perhaps experts beside each MLP."""

from dataclasses import replace
from typing import Any

import torch

from minipaged import checks
from minipaged.models.attention import Attention
from minipaged.models.base import ModelShape, declared_option, read_activation, read_layer_types
from minipaged.models.layer_memory import KV, LayerMemory, SharedKV
from minipaged.models.mlp import MLP, MixtureOfExperts, MLPShape, check_top_k
from minipaged.models.rope import rope_frequencies
from minipaged.models.weights import Weights
from minipaged_kernels import Array, Batch, KVCache, zeros_like
from minipaged_kernels.matrices import stack

OPTIONS_PER_LAYER = frozenset({"head_dim", "num_key_value_heads"})


class Gemma4:
    @staticmethod
    def read_shape(config: Any) -> ModelShape:
        shape = ModelShape.from_config(config)
        read_activation(config, "hidden_activation")
        kinds = read_layer_types(config, ["full_attention", "sliding_attention"])
        window = checks.integer("sliding_window", config.sliding_window, 1)
        memories: list[LayerMemory] = [
            KV(*heads, window if kind == "sliding_attention" else None)
            for heads, kind in zip(shape.kv_shapes, kinds, strict=True)
        ]
        if len(set(zip(kinds, memories, strict=True))) > len(set(kinds)):
            raise ValueError(
                "The model's per_layer_config must be the same for layers of one type."
            )
        # The last layers each use the K/V of the last earlier layer of their own type.
        most_shared = shape.layers - 1 - max(map(kinds.index, kinds))
        shared = checks.integer("num_kv_shared_layers", config.num_kv_shared_layers, 0, most_shared)
        last_of = {kind: index for index, kind in enumerate(kinds[: shape.layers - shared])}
        for index in range(shape.layers - shared, shape.layers):
            memories[index] = SharedKV(last_of[kinds[index]])

        if declared_option(config, "hidden_size_per_layer_input"):
            size = config.vocab_size_per_layer_input
            checks.integer("vocab_size_per_layer_input", size, config.vocab_size)
        if declared_option(config, "enable_moe_block"):
            check_top_k(config, "top_k_experts")
        ropes(config)
        return replace(shape, per_layer=tuple(memories))

    def __init__(self, config: Any, weights: Weights) -> None:
        self.shape = shape = self.read_shape(config)
        self.backend, self.eps = weights.backend, float(config.rms_norm_eps)
        self.soft_cap = config.final_logit_softcapping
        self.ropes = {
            kind: (self.backend.array(frequencies), scale)
            for kind, (frequencies, scale) in ropes(config).items()
        }
        # First, as it is the largest tensor, and is held twice while it is copied.
        self.per_layer = None
        if declared_option(config, "hidden_size_per_layer_input"):
            self.per_layer = PerLayerEmbeddings(config, weights)
        self.embedding, self.output = weights.embedding_and_head("embed_tokens", config)
        self.layers = [Gemma4Layer(config, shape, weights, index) for index in range(shape.layers)]
        self.norm = weights.vector("norm.weight", shape.hidden_size)

    def forward(self, batch: Batch, caches: list[KVCache]) -> Array:
        ops, x = self.backend, self.embedding.lookup(batch.token_ids)  # [tokens, hidden]
        x = embedded = ops.add(x, zeros_like(x), x_scale=self.shape.hidden_size**0.5)
        rotations = {
            kind: ops.rotation(batch.positions, *rope) for kind, rope in self.ropes.items()
        }
        for index, layer in enumerate(self.layers):
            own = self.per_layer(index, batch.token_ids, embedded) if self.per_layer else None
            x = layer.forward(x, own, rotations[layer.kind], caches[index], batch.for_layer(index))
        return ops.rms_norm(x, self.norm, self.eps)

    def head(self, hidden: Array) -> Array:
        logits = self.output(hidden)
        return self.backend.soft_cap(logits, float(self.soft_cap)) if self.soft_cap else logits


class PerLayerEmbeddings:
    """A small second input for each layer: partly looked up, and partly from the embedding."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self.backend, hidden = weights.backend, config.hidden_size
        self.size = size = config.hidden_size_per_layer_input
        width, vocab_size = config.num_hidden_layers * size, config.vocab_size_per_layer_input
        table = weights.take_matrix("embed_tokens_per_layer.weight", vocab_size, width)
        projection = weights.take_matrix("per_layer_model_projection.weight", width, hidden)
        firsts = range(0, width, size)
        self.tables = [self.backend.linear(table.narrow(1, first, size)) for first in firsts]
        self.projections = [self.backend.linear(projection.narrow(0, i, size)) for i in firsts]
        self.norm = weights.vector("per_layer_projection_norm.weight", size)
        # The norm's input is divided by sqrt(hidden), which is the same as a larger epsilon.
        self.eps = float(config.rms_norm_eps) * hidden

    def __call__(self, layer: int, token_ids: Array, embedded: Array) -> Array:
        projected = self.backend.rms_norm(self.projections[layer](embedded), self.norm, self.eps)
        looked_up = self.tables[layer].lookup(token_ids)
        return self.backend.add(projected, looked_up, 0.5**0.5, (0.5 * self.size) ** 0.5)


class Gemma4Layer:
    def __init__(self, config: Any, shape: ModelShape, weights: Weights, index: int) -> None:
        self.backend, self.eps = weights.backend, float(config.rms_norm_eps)
        self.kind = config.layer_types[index]
        self.activation = read_activation(config, "hidden_activation")
        layer, hidden = weights.under(f"layers.{index}."), shape.hidden_size
        self.attention = attention(config, shape, layer.under("self_attn."), index)
        is_wide = config.use_double_wide_mlp and self.attention.shares_kv
        mlp = MLPShape(hidden, config.intermediate_size * (2 if is_wide else 1), self.activation)
        self.mlp = MLP(layer.under("mlp."), mlp)
        self.scale = float(layer.take("layer_scalar", 1))

        norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
        norms = [f"{name}_layernorm" for name in norms]
        self.experts = None
        if declared_option(config, "enable_moe_block"):
            norms += ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2"]
            norms += ["post_feedforward_layernorm_2"]
            self.router_norm = layer.array(layer.take("router.scale", hidden).float() / hidden**0.5)
            self.experts = MixtureOfExperts(
                layer,
                mlp._replace(inner=config.moe_intermediate_size),
                layer.take("router.proj.weight", config.num_experts, hidden),
                config.top_k_experts,
                scales=layer.take("router.per_expert_scale", config.num_experts),
            )
        if size := declared_option(config, "hidden_size_per_layer_input"):
            norms += ["post_per_layer_input_norm"]
            self.input_gate = layer.linear({"per_layer_input_gate": size}, hidden, bias=False)
            self.input_projection = layer.linear({"per_layer_projection": hidden}, size, bias=False)
        self.norms = {name: layer.vector(f"{name}.weight", hidden) for name in norms}

    def forward(
        self, x: Array, own_input: Array | None, rotation: Array, cache: KVCache, batch: Batch
    ) -> Array:
        """Each block has a norm after it as well as before, and the whole sum is then scaled."""
        ops, norm = self.backend, self._norm
        update = self.attention(norm(x, "input_layernorm"), rotation, cache, batch)
        x = ops.add(x, norm(update, "post_attention_layernorm"))
        update = norm(self._feed_forward(x), "post_feedforward_layernorm")
        if own_input is not None:
            x = ops.add(x, update)
            gated = ops.gate(own_input, self.input_gate(x), self.activation)
            update = norm(self.input_projection(gated), "post_per_layer_input_norm")
        return ops.add(x, update, self.scale, self.scale)

    def _feed_forward(self, x: Array) -> Array:
        ops, norm = self.backend, self._norm
        dense = self.mlp(norm(x, "pre_feedforward_layernorm"))
        if self.experts is None:
            return dense
        router_input = ops.rms_norm(x, self.router_norm, self.eps)
        routed = self.experts(norm(x, "pre_feedforward_layernorm_2"), router_input)
        dense = norm(dense, "post_feedforward_layernorm_1")
        return ops.add(dense, norm(routed, "post_feedforward_layernorm_2"))

    def _norm(self, x: Array, name: str) -> Array:
        return self.backend.rms_norm(x, self.norms[name], self.eps)


def attention(config: Any, shape: ModelShape, weights: Weights, index: int) -> Attention:
    memory = shape.memories[index]
    kv = shape.memories[memory.layer] if isinstance(memory, SharedKV) else memory
    assert isinstance(kv, KV)
    size, hidden, has_bias = kv.head_size, shape.hidden_size, config.attention_bias
    names = ["q_proj"]
    norms = [weights.take("q_norm.weight", size)] * shape.heads
    if kv is memory:
        values_are_keys = config.attention_k_eq_v and kv.window is None  # before norm and RoPE
        names += ["k_proj", "k_proj" if values_are_keys else "v_proj"]
        k_norm = weights.take("k_norm.weight", size)
        norms += [k_norm] * kv.kv_heads + [torch.ones_like(k_norm)] * kv.kv_heads
    else:  # some checkpoints have these all the same
        weights.discard(["k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias"])
        weights.discard(["k_norm.weight"])

    rows = {name: size * (shape.heads if name == "q_proj" else kv.kv_heads) for name in names}
    matrices = {name: weights.take_matrix(f"{name}.weight", rows[name], hidden) for name in rows}
    biases = {name: weights.take(f"{name}.bias", rows[name]) for name in rows if has_bias}
    bias = torch.cat([biases[name] for name in names]) if has_bias else None
    return Attention(
        backend=weights.backend,
        qkv=weights.backend.linear(stack([matrices[name] for name in names]), bias),
        head_norms=weights.array(torch.stack(norms)),
        eps=float(config.rms_norm_eps),
        scale=1.0,
        window=kv.window,
        shares_kv=kv is not memory,
        out=weights.linear({"o_proj": hidden}, shape.heads * size, has_bias),
    )


def ropes(config: Any) -> dict[str, tuple[torch.Tensor, float]]:
    """By the type of layer."""
    found = {}
    for kind in sorted(set(config.layer_types)):
        own = config.per_layer_config[config.layer_types.index(kind)]
        found[kind] = rope_frequencies(own, own.head_dim, kind)
    return found
