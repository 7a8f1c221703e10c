"""GPT-2: learned positions, LayerNorm, and a KV head for every query head."""

from typing import Any

from minipaged.models.base import ModelShape, read_activation
from minipaged.models.splits import ColumnParallel, Plan, Replicated, RowParallel
from minipaged.models.weights import Weights
from minipaged_kernels import Array, Batch, KVCache


class GPT2:
    @staticmethod
    def read_shape(config: Any) -> ModelShape:
        """Refuse, before any weights are fetched, what could not be computed exactly."""
        shape = ModelShape.from_config(config)
        read_activation(config, "activation_function")
        if shape.heads * shape.head_size != config.n_embd or shape.kv_heads != shape.heads:
            raise ValueError(f"n_embd ({config.n_embd}) does not divide among the n_head heads.")
        return shape

    def __init__(self, config: Any, weights: Weights) -> None:
        self.shape = shape = self.read_shape(config)
        self.backend = weights.backend
        self.eps = float(config.layer_norm_epsilon)
        self.embedding, self.head = weights.embedding_and_head("wte", config)
        self.positions = weights.linear({"wpe": config.n_positions}, shape.hidden_size, bias=False)
        self.layers = [GPT2Layer(config, shape, weights, index) for index in range(shape.layers)]
        self.norm = weights.layer_norm("ln_f", shape.hidden_size)

    def forward(self, batch: Batch, caches: list[KVCache]) -> Array:
        # `x` is what the last block wants to add to the residual stream. The next norm adds it.
        residual = self.embedding.lookup(batch.token_ids)  # [tokens, hidden]
        x = self.positions.lookup(batch.positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.forward(residual, x, cache, batch)
        return self.backend.add_layer_norm(residual, x, *self.norm, self.eps)


class GPT2Layer:
    def __init__(self, config: Any, shape: ModelShape, weights: Weights, index: int) -> None:
        self.backend = weights.backend
        self.eps = float(config.layer_norm_epsilon)
        self.activation = read_activation(config, "activation_function")
        self.scale = shape.head_size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= index + 1

        hidden, inner = shape.hidden_size, config.n_inner or 4 * shape.hidden_size
        layer = weights.under(f"h.{index}.")
        self.attention_norm = layer.layer_norm("ln_1", hidden)
        self.qkv = layer.conv1d("attn.c_attn", 3 * hidden, hidden)
        self.out = layer.conv1d("attn.c_proj", hidden, hidden)
        self.mlp_norm = layer.layer_norm("ln_2", hidden)
        self.up = layer.conv1d("mlp.c_fc", inner, hidden)
        self.down = layer.conv1d("mlp.c_proj", hidden, inner)

    def forward(self, residual: Array, x: Array, cache: KVCache, batch: Batch) -> Array:
        ops = self.backend
        qkv = self.qkv(ops.add_layer_norm(residual, x, *self.attention_norm, self.eps))
        queries = ops.write_cache(qkv, cache, batch)
        x = self.out(ops.attention(queries, cache, batch, self.scale))

        x = self.up(ops.add_layer_norm(residual, x, *self.mlp_norm, self.eps))
        return self.down(ops.activate(x, self.activation, gated=False))


# Only tensor parallelism reads this: see parallel/shards.py.
TENSOR_PARALLEL_PLAN: Plan = {
    "wte": Replicated(),
    "wpe": Replicated(),
    "h.*.ln_1": Replicated(),
    "h.*.attn.c_attn": ColumnParallel(by="heads", fused=3),  # queries, keys and values
    "h.*.attn.c_proj": RowParallel(by="heads"),
    "h.*.ln_2": Replicated(),
    "h.*.mlp.c_fc": ColumnParallel(by="units"),
    "h.*.mlp.c_proj": RowParallel(by="units"),
    "ln_f": Replicated(),
    "lm_head": Replicated(),
}
