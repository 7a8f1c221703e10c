"""Where each tensor of the original checkpoint lies in a GGUF file. Only the header is needed."""

import re
from collections.abc import Iterator
from typing import Any

from minipaged.loading.gguf.header import StoredTensor
from minipaged.loading.gguf.rope import DIVISORS
from minipaged.loading.gguf.settings import Settings

Tensors = dict[str, StoredTensor]
Pieces = Iterator[tuple[str, StoredTensor]]

NAME = re.compile(r"^(?:blk\.([0-9]{1,6})\.)?(.*)", re.DOTALL)
OUTSIDE = -1  # stands for the layer of a tensor that is in none


def list_contents(settings: Settings, names: dict[str, str], config: Any) -> Tensors:
    """By Transformers' full names. A tensor that has none is refused."""
    is_gpt2, contents = config.model_type == "gpt2", {}
    body, stack = ("transformer.", "h") if is_gpt2 else ("model.", "layers")
    for layer, tensors in _by_layer(settings).items():
        prefix = body if layer == OUTSIDE else f"{body}{stack}.{layer}."
        if not is_gpt2:  # which has no RoPE, and whose Q, K and V are one matrix here too
            tensors.pop(DIVISORS, None)  # they are in the config
            _unfuse(tensors, config)
        for stored_name, tensor in tensors.items():
            for name, piece in _renamed(stored_name, tensor, names, config):
                name = name if name.startswith("lm_head.") else prefix + name
                if name in contents:
                    raise ValueError(f"It has two tensors for {name!r}.")
                contents[name] = piece
    return contents


def _by_layer(settings: Settings) -> dict[int, Tensors]:
    layers: dict[int, Tensors] = {}
    for name, tensor in settings.parts.tensors.items():
        ((layer, short),) = NAME.findall(name)
        layers.setdefault(int(layer or OUTSIDE), {})[short] = tensor
    for guessing in range(settings.layers, settings.blocks):
        layers.pop(guessing, None)
    if odd := layers.keys() ^ set(range(OUTSIDE, settings.layers)):
        raise ValueError(f"Its tensors and its block_count disagree about layer {min(odd)}.")
    return layers


def _unfuse(layer: Tensors, config: Any) -> None:
    """The converter may stack matrices that have the same input."""

    def split(fused: str, first_rows: int, first: str, *others: str) -> None:
        """The `others` share the remaining rows equally."""
        for kind in (".weight", ".bias"):
            if tensor := layer.pop(fused + kind, None):
                each, odd = divmod(tensor.shape[0] - first_rows, len(others))
                if odd or each < 1 or any(name + kind in layer for name in (first, *others)):
                    raise ValueError(f"Tensor {fused + kind!r} does not fit its layer.")
                layer[first + kind] = _rows(tensor, 0, first_rows)
                for index, name in enumerate(others):
                    layer[name + kind] = _rows(tensor, first_rows + index * each, each)

    is_qwen35 = config.model_type.startswith("qwen3_5")
    if out := layer.get("attn_output.weight"):
        queries = out.shape[-1] * (2 if is_qwen35 else 1)  # there, each head has a gate beside it
        split("attn_qkv", queries, "attn_q", "attn_k", "attn_v")
    elif is_qwen35:
        heads = config.linear_num_value_heads
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        channels = 2 * keys + heads * config.linear_value_head_dim
        split("attn_qkv_gate", channels, "attn_qkv", "attn_gate")
        split("ssm_beta_alpha", heads, "ssm_beta", "ssm_alpha")


def _renamed(name: str, tensor: StoredTensor, names: dict[str, str], config: Any) -> Pieces:
    module, _, kind = name.rpartition(".")
    if name in names:
        yield names[name], tensor
    elif name == "ffn_gate_up_exps.weight" and "ffn_up_exps" in names:
        yield from _experts(tensor, [names["ffn_gate_exps"], names["ffn_up_exps"]], config)
    elif module.endswith("_exps") and module in names and kind == "weight":
        yield from _experts(tensor, [names[module]], config)
    elif not module.endswith("_exps") and module in names and kind in ("weight", "bias"):
        yield f"{names[module]}.{kind}", tensor
    else:
        raise ValueError(f"This architecture has no place for tensor {name!r}.")


def _experts(tensor: StoredTensor, templates: list[str], config: Any) -> Pieces:
    """[experts, rows, columns]. An expert's rows hold a matrix for each of the names."""
    shape = tensor.shape
    if len(shape) != 3 or shape[0] != config.num_experts or shape[1] % len(templates):
        raise ValueError(f"It has {config.num_experts} experts, and a tensor of them is {shape}.")
    flat, height = (
        tensor._replace(shape=(shape[0] * shape[1], shape[2])),
        shape[1] // len(templates),
    )
    names = [template.format(expert=n) for n in range(shape[0]) for template in templates]
    for index, name in enumerate(names):
        yield f"{name}.weight", _rows(flat, index * height, height)


def _rows(tensor: StoredTensor, first: int, count: int) -> StoredTensor:
    """Of a matrix, or a vector's numbers."""
    each = tensor.nbytes // tensor.shape[0]
    row_bytes = tensor.row_bytes if len(tensor.shape) > 1 else count * each
    shape = count, *tensor.shape[1:]
    return tensor._replace(shape=shape, row_bytes=row_bytes, offset=tensor.offset + first * each)
