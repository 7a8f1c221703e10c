"""Any other decoder: Transformers' own model, with our attention and our matrices inside it."""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minipaged.models.bridge.attention import NAME, Step, Unsupported, use_paged_attention
from minipaged.models.bridge.deferred import read
from minipaged.models.bridge.layers import (
    KernelExperts,
    KernelLinear,
    Role,
    packed_weight,
    role_of,
    stored_weight,
)
from minipaged.models.bridge.support import read_shape, windows
from minipaged_kernels import Array, Backend, Batch, KVCache


class Original(NamedTuple):
    """What we copy of a Transformers model. Its tensors are only read, and may be `Deferred`."""

    kind: type
    config: Any
    tensors: dict[str, Tensor]  # emptied as we go, which frees a pickle's

    @classmethod
    def of(cls, model: Any) -> "Original":
        return cls(type(model), model.config, model.state_dict(keep_vars=True))


class TransformersModel:
    def __init__(self, original: Original, backend: Backend) -> None:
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
        use_paged_attention(self.hf.config)

    def forward(self, batch: Batch, caches: list[KVCache]) -> Array:
        attends = [partial(self._attend, batch.for_layer(i), kv) for i, kv in enumerate(caches)]
        layers = zip(attends, self.windows, self.shape.kv_shapes, strict=True)
        step = Step(self.shape.heads, len(batch.token_ids), layers)
        token_ids, positions = self._as_row(batch.token_ids), self._as_row(batch.positions)
        return self.backend.array(step.run(self._body, token_ids, positions))

    def _attend(
        self, batch: Batch, cache: KVCache, qkv: Tensor, scale: float, window: int | None
    ) -> Tensor:
        ops = self.backend
        rows = ops.array(qkv.flatten(1).to(ops.dtype).contiguous())
        queries = ops.write_cache(rows, cache, batch)
        return torch.as_tensor(ops.attention(queries, cache, batch, scale, window))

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


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


@torch.no_grad()
def _private_copy(original: Original, backend: Backend) -> Any:
    """Buffers, such as RoPE's, are made afresh in float32."""
    config, tensors = copy.deepcopy(original.config), original.tensors
    config._attn_implementation = "eager"
    if backend.has_own_matmul:
        config._experts_implementation = "eager"  # the others would widen every expert
    with nn.modules.module.register_module_parameter_registration_hook(_without_memory):
        model = original.kind(config).eval()  # its random weights would double the memory
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name in tensors:
            buffer.copy_(read(tensors.pop(name)))
    shapes = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
    if wrong := shapes.items() ^ {(name, each.shape) for name, each in tensors.items()}:
        raise Unsupported(f"its {min(wrong)[0]!r} is not as its config says")
    _fill(model, tensors, backend)
    return model.to(backend.device)


def _fill(model: nn.Module, tensors: dict[str, Tensor], backend: Backend) -> None:
    """Replace each empty parameter, or its whole module, by a copy in the back end's form."""
    roles = {n: role_of(model, n) if backend.has_own_matmul else Role.PLAIN for n in tensors}
    ties = {name: id(tensor) for name, tensor in tensors.items()}
    packed: dict[int, Tensor] = {}  # these two keep tied weights one
    plain: dict[int, Tensor] = {}

    def turn(name: str) -> tuple[bool, int, bool]:
        """A matrix is held twice while it is copied, so the largest go while there is room."""
        tensor = tensors[name]
        return tensor.dim() != 2, -tensor.numel(), roles[name] is Role.EMBEDDING

    for name in sorted(tensors, key=turn):
        if name not in tensors:  # it went with its module
            continue
        (path, _, attribute), role, tie = name.rpartition("."), roles[name], ties[name]
        module = model.get_submodule(path)
        if role in (Role.LINEAR, Role.ROUTER, Role.EXPERTS):
            own = {each: tensors.pop(f"{path}.{each}") for each in module.state_dict()}
            if role is Role.EXPERTS:
                model.set_submodule(path, KernelExperts(module, backend, **own))
            else:
                linear = KernelLinear(module, backend, role, **own)
                model.set_submodule(path, linear)
                packed[tie] = linear.weight
            continue
        tensor = tensors.pop(name)
        delattr(module, attribute)
        if role is Role.EMBEDDING:
            if tie not in packed:
                packed[tie] = packed_weight(backend.linear(read(tensor)), tensor.shape, backend)
            setattr(module, attribute, packed[tie])
        elif role is Role.OTHER_EXPERTS:
            setattr(module, attribute, stored_weight(tensor, backend))
        else:
            if tie not in plain:
                numbers = read(tensor).to(backend.device, backend.dtype, copy=True)
                plain[tie] = nn.Parameter(numbers, requires_grad=False)
            setattr(module, attribute, plain[tie])
