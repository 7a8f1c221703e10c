"""Qwen3.5, dense or with experts: most layers are Gated DeltaNet, and the rest gated attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minipaged import checks
from minipaged.models.attention import Attention
from minipaged.models.base import ModelShape, read_activation, read_layer_types
from minipaged.models.layer_memory import KV, LayerMemory, State
from minipaged.models.mlp import MLP, MixtureOfExperts, MLPShape, check_top_k
from minipaged.models.rope import rope_frequencies
from minipaged.models.weights import Weights
from minipaged_kernels import Activation, Array, Batch, StateCache, zeros_like
from minipaged_kernels.matrices import stack

L2_EPS = 1e-6  # of the queries' and keys' lengths in Gated DeltaNet


class Qwen35:
    @staticmethod
    def read_shape(config: Any) -> ModelShape:
        shape = ModelShape.from_config(config)
        rope_frequencies(config, shape.head_size, may_be_partial=True)
        read_activation(config, "hidden_act")
        if has_experts(config):
            check_top_k(config, "num_experts_per_tok")
        memories: dict[str, LayerMemory] = {
            "full_attention": KV(shape.kv_heads, shape.head_size),
            "linear_attention": GatedDeltaNet.memory(config),
        }
        kinds = read_layer_types(config, memories)
        return replace(shape, per_layer=tuple(memories[kind] for kind in kinds))

    def __init__(self, config: Any, weights: Weights) -> None:
        self.shape = shape = self.read_shape(config)
        self.backend = weights.backend
        self.eps = float(config.rms_norm_eps)
        turning, _ = rope_frequencies(config, shape.head_size, may_be_partial=True)
        still = torch.zeros(shape.head_size // 2 - len(turning))  # see `gated_attention`
        self.frequencies = self.backend.array(torch.cat([turning, still]))
        self.embedding, self.head = weights.embedding_and_head("embed_tokens", config)
        self.layers = [Qwen35Layer(config, shape, weights, index) for index in range(shape.layers)]
        self.norm = weights.array(norm_weight(weights, "norm", shape.hidden_size))

    def forward(self, batch: Batch, caches: list[Any]) -> Array:
        residual = self.embedding.lookup(batch.token_ids)  # [tokens, hidden]
        x = zeros_like(residual)
        rotation = self.backend.rotation(batch.positions, self.frequencies, 1.0)
        for index, layer in enumerate(self.layers):
            x = layer.forward(residual, x, rotation, caches[index], batch.for_layer(index))
        return self.backend.add_rms_norm(residual, x, self.norm, self.eps)


class Qwen35Layer:
    def __init__(self, config: Any, shape: ModelShape, weights: Weights, index: int) -> None:
        self.backend, self.eps = weights.backend, float(config.rms_norm_eps)
        layer, hidden = weights.under(f"layers.{index}."), shape.hidden_size
        self.mixer_norm = layer.array(norm_weight(layer, "input_layernorm", hidden))
        self.mixer: Attention | GatedDeltaNet
        if isinstance(shape.memories[index], State):
            self.mixer = GatedDeltaNet(config, layer.under("linear_attn."))
        else:
            self.mixer = gated_attention(config, shape, layer.under("self_attn."))
        self.mlp_norm = layer.array(norm_weight(layer, "post_attention_layernorm", hidden))
        self.mlp: MLP | ExpertsWithShared
        if has_experts(config):
            self.mlp = ExpertsWithShared(config, layer.under("mlp."))
        else:
            self.mlp = MLP(layer.under("mlp."), mlp_shape(config, config.intermediate_size))

    def forward(
        self, residual: Array, x: Array, rotation: Array, cache: Any, batch: Batch
    ) -> Array:
        ops = self.backend
        x = ops.add_rms_norm(residual, x, self.mixer_norm, self.eps)
        x = self.mixer(x, rotation, cache, batch)
        return self.mlp(ops.add_rms_norm(residual, x, self.mlp_norm, self.eps))


class GatedDeltaNet:
    """A short convolution, and then for each head a matrix that learns to map keys to values."""

    @staticmethod
    def memory(config: Any) -> State:
        for option in ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads"):
            checks.integer(f"linear_{option}", getattr(config, f"linear_{option}"), 1)
        heads = checks.integer("linear_num_value_heads", config.linear_num_value_heads, 1)
        if heads % config.linear_num_key_heads:
            checks.reject("linear_num_value_heads", "a multiple of linear_num_key_heads", heads)
        keys, values = widths(config)
        convolution = (config.linear_conv_kernel_dim - 1) * (2 * keys + values)
        return State(convolution + config.linear_key_head_dim * values)

    def __init__(self, config: Any, weights: Weights) -> None:
        self.backend, self.eps = weights.backend, float(config.rms_norm_eps)
        self.activation = read_activation(config, "hidden_act")
        key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
        self.key_shape = key_heads, key_size
        hidden, heads = config.hidden_size, config.linear_num_value_heads
        keys, values = widths(config)
        channels, taps = 2 * keys + values, config.linear_conv_kernel_dim

        self.qkv = weights.linear({"in_proj_qkv": channels}, hidden, bias=False)
        self.conv = weights.convolution("conv1d", channels, taps, bias=False)
        self.conv_floats = (taps - 1) * channels
        # As an RMS norm, this gives each key a length of 1, and each query 1 / sqrt(key_size).
        lengths = torch.tensor([1 / key_size, key_size**-0.5]).repeat_interleave(key_heads)
        self.qk_norm = weights.array(lengths[:, None].expand(-1, key_size))
        gates = [weights.take(f"in_proj_{name}.weight", heads, hidden) for name in "ba"]
        self.gates = self.backend.linear(torch.cat(gates), in_floats=True)
        rate, bias = weights.take("A_log", heads).float().exp(), weights.take("dt_bias", heads)
        self.decay_parameters = weights.floats(torch.stack([rate, bias.float()]))
        self.norm = weights.vector("norm.weight", config.linear_value_head_dim)
        self.output_gate = weights.linear({"in_proj_z": values}, hidden, bias=False)
        self.out = weights.linear({"out_proj": hidden}, values, bias=False)

    def __call__(self, x: Array, rotation: Array, cache: StateCache, batch: Batch) -> Array:
        """It needs no `rotation`: a recurrence knows the order of its tokens."""
        ops = self.backend
        qkv = ops.causal_conv(self.qkv(x), *self.conv, cache, batch)
        qkv = ops.activate(qkv, self.activation, gated=False)
        ops.norm_heads(qkv, self.qk_norm, L2_EPS / self.key_shape[1])
        matrices = cache._replace(offset=cache.offset + self.conv_floats)
        read = ops.gated_delta_rule(
            qkv, self.gates(x), self.decay_parameters, self.key_shape, matrices, batch
        )
        read = ops.rms_norm(read, self.norm, self.eps)
        return self.out(ops.gate(read, self.output_gate(x), Activation.SILU))


class ExpertsWithShared:
    """Beside the chosen experts, one that every token uses, through a gate of its own."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self.backend, hidden = weights.backend, config.hidden_size
        router = weights.take("gate.weight", config.num_experts, hidden)
        shape = mlp_shape(config, config.moe_intermediate_size)
        self.routed = MixtureOfExperts(weights, shape, router, config.num_experts_per_tok)
        shape = mlp_shape(config, config.shared_expert_intermediate_size)
        self.shared = MLP(weights.under("shared_expert."), shape)
        gate = weights.take("shared_expert_gate.weight", 1, hidden)
        self.shared_gate = self.backend.linear(gate, in_floats=True)

    def __call__(self, x: Array) -> Array:
        shared = self.backend.gate(self.shared(x), self.shared_gate(x), Activation.SIGMOID)
        return self.backend.add(self.routed(x), shared)


def gated_attention(config: Any, shape: ModelShape, weights: Weights) -> Attention:
    """Only the first dimensions of a head turn, but our RoPE pairs i with i + head_size / 2. So
    queries' and keys' dimensions are reordered alike, which changes no dot product."""
    size, hidden, has_bias = shape.head_size, shape.hidden_size, config.attention_bias
    frequencies, rope_scale = rope_frequencies(config, size, may_be_partial=True)
    half = len(frequencies)
    first, second, still = torch.arange(size).tensor_split([half, 2 * half])
    order = torch.cat([first, still[::2], second, still[1::2]])

    # In `q_proj`, each head is followed by its gate.
    q_rows, gate_rows = torch.arange(2 * shape.heads * size).view(-1, 2, size).unbind(1)
    q_rows, gate_rows = q_rows[:, order].flatten(), gate_rows.flatten()
    k_rows = torch.arange(shape.kv_heads * size).view(-1, size)[:, order].flatten()
    heights = {"q_proj": 2 * len(q_rows), "k_proj": len(k_rows), "v_proj": len(k_rows)}
    q, k, v = (weights.take_matrix(f"{name}.weight", n, hidden) for name, n in heights.items())
    qkv, gate, qkv_bias, gate_bias = stack([q[q_rows], k[k_rows], v]), q[gate_rows], None, None
    if has_bias:
        q, k, v = (weights.take(f"{name}.bias", n) for name, n in heights.items())
        qkv_bias, gate_bias = torch.cat([q[q_rows], k[k_rows], v]), q[gate_rows]
    # RoPE's scale is for the dimensions that turn, so it goes into their norms' weights.
    scales = torch.where(torch.arange(size) < 2 * half, rope_scale, 1.0)
    q_norm, k_norm = ((norm_weight(weights, f"{x}_norm", size) * scales)[order] for x in "qk")
    return Attention(
        backend=weights.backend,
        qkv=weights.backend.linear(qkv, qkv_bias),
        head_norms=weights.array(torch.stack([q_norm] * shape.heads + [k_norm] * shape.kv_heads)),
        eps=float(config.rms_norm_eps),
        scale=size**-0.5,
        gate=weights.backend.linear(gate, gate_bias),
        out=weights.linear({"o_proj": hidden}, shape.heads * size, has_bias),
    )


def norm_weight(weights: Weights, name: str, size: int) -> Tensor:
    """The checkpoint holds its difference from 1."""
    return 1 + weights.take(f"{name}.weight", size).float().cpu()


def widths(config: Any) -> tuple[int, int]:
    """Of all Gated DeltaNet's keys, and of all its values."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    return keys, config.linear_num_value_heads * config.linear_value_head_dim


def mlp_shape(config: Any, inner: int) -> MLPShape:
    return MLPShape(config.hidden_size, inner, read_activation(config, "hidden_act"))


def has_experts(config: Any) -> bool:
    return config.model_type == "qwen3_5_moe_text"
