"""Any other decoder: Transformers' own model, with our paged attention registered inside it.

The model sees one long sequence with explicit positions, and keeps no cache. It builds no mask for
an attention that it does not know, so causality and windows are ours.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from minipaged.models.bridge.support import Unsupported, read_shape, windows
from minipaged_kernels import Array, Backend, Batch, KVCache

NAME = "minipaged"

# What a layer may hand its attention without changing the arithmetic. All else is refused.
HARMLESS = {
    "cache_position",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_embeddings",
    "position_ids",
    "return_dict",
    "use_cache",
}


@dataclass
class Step:
    """Travels to every layer's attention as the keyword argument `paged`."""

    backend: Backend
    heads: int
    # For each layer in turn: its batch, its cache, its window, and (kv_heads, head_size).
    layers: Iterator[tuple[Batch, KVCache, int | None, tuple[int, int]]]


def paged_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_size], with RoPE applied
    key: Tensor,  # [1, kv_heads, tokens, head_size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged: Step | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if paged is None:
        raise Unsupported("its layers drop the keyword argument that carries our block tables")
    if (layer := next(paged.layers, None)) is None:
        raise Unsupported("it calls attention more than once in a layer")
    batch, cache, window, (kv_heads, head_size) = layer
    for name in others.keys() - HARMLESS:
        if others[name] is not None:
            raise Unsupported(f"its attention takes {name!r}, which our kernels lack")
    if attention_mask is not None or sliding_window not in (None, window):
        raise Unsupported("its attention has a mask of its own")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if not is_causal:
        raise Unsupported("its attention is not causal")
    ops, tokens = paged.backend, len(batch.token_ids)
    sizes = [(1, count, tokens, head_size) for count in (paged.heads, kv_heads, kv_heads)]
    if [query.shape, key.shape, value.shape] != sizes:  # the kernels check no bounds
        raise Unsupported("its heads do not have the sizes that its config gives")

    qkv = torch.cat([x[0].transpose(0, 1) for x in (query, key, value)], dim=1).flatten(1)
    queries = ops.write_cache(ops.array(qkv.to(ops.dtype).contiguous()), cache, batch)
    scale = head_size**-0.5 if scaling is None else float(scaling)
    out = torch.as_tensor(ops.attention(queries, cache, batch, scale, window))
    return out.view(1, tokens, paged.heads, -1).to(query.dtype), None


AttentionInterface.register(NAME, paged_attention)


class TransformersModel:
    def __init__(self, original: Any, backend: Backend) -> None:
        self.backend = backend
        self.hf = _private_copy(original, backend)
        self.shape = read_shape(self.hf.config)
        self.windows = windows(self.hf.config)
        # We need logits for a few rows only, and some models scale or cap them after the matrix.
        # So the body is taken out, and what is left of the model's own `forward` is the head.
        body = self.hf.get_decoder()
        self._body = body.forward
        output_type = type(self._body(input_ids=self._as_row([0]), use_cache=False))
        body.forward = partial(_pass_through, output_type)
        self.hf.config._attn_implementation = NAME

    def forward(self, batch: Batch, caches: list[KVCache]) -> Array:
        batches = map(batch.for_layer, range(len(caches)))
        layers = zip(batches, caches, self.windows, self.shape.kv_shapes, strict=True)
        step = Step(self.backend, self.shape.heads, layers)
        token_ids, positions = self._as_row(batch.token_ids), self._as_row(batch.positions)
        out = self._body(input_ids=token_ids, position_ids=positions, use_cache=False, paged=step)
        if next(step.layers, None):
            raise Unsupported("not all its layers use Transformers' AttentionInterface")
        return self.backend.array(out.last_hidden_state[0])

    def head(self, hidden: Array) -> Tensor:
        return self.hf(inputs_embeds=torch.as_tensor(hidden)[None], use_cache=False).logits[0]

    def own_logits(self, token_ids: list[int]) -> Tensor:
        """[tokens, vocabulary] from the whole model with its own attention, to check ours by."""
        body = self.hf.get_decoder()
        stub, body.forward = body.forward, self._body
        self.hf.config._attn_implementation = "eager"
        try:
            return self.hf(input_ids=self._as_row(token_ids), use_cache=False).logits[0]
        finally:
            body.forward, self.hf.config._attn_implementation = stub, NAME

    def _as_row(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.backend.device)[None]


def _pass_through(output_type: type, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
    return output_type(last_hidden_state=inputs_embeds)


class KernelLinear(nn.Module):
    """An `nn.Linear` on the back end's own matmul: packed, or quantised."""

    def __init__(self, linear: nn.Linear, backend: Backend) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.backend, self.packed = backend, backend.linear(linear.weight, linear.bias)
        self.bias = None if linear.bias is None else linear.bias.to(backend.dtype, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.backend.array(x.reshape(-1, self.in_features).to(self.backend.dtype))
        return torch.as_tensor(self.packed(rows)).view(*x.shape[:-1], self.out_features)

    @cached_property
    def weight(self) -> Tensor:
        """Unpacked only for the few models that reach past `forward`."""
        every_row = self.backend.array(torch.arange(self.out_features))
        return torch.as_tensor(self.packed.lookup(every_row))


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


def _private_copy(original: Any, backend: Backend) -> Any:
    """The original is only read. Buffers, such as RoPE's, are made afresh in float32."""
    config = copy.deepcopy(original.config)
    config._attn_implementation = "eager"
    with nn.modules.module.register_module_parameter_registration_hook(_without_memory):
        model = type(original)(config).eval()  # its random weights would double the memory
    model.load_state_dict(original.state_dict(), assign=True)
    model.requires_grad_(False)

    if backend.has_own_matmul:
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Linear:  # a subclass may compute something else
                    setattr(parent, name, KernelLinear(child, backend))
    converted: dict[tuple[int, torch.Size], Tensor] = {}  # so that tied weights stay one
    for parameter in model.parameters():
        key = parameter.data_ptr(), parameter.shape
        if key not in converted:
            converted[key] = parameter.to(backend.device, backend.dtype, copy=True)
        parameter.data = converted[key]
    return model.to(backend.device)
