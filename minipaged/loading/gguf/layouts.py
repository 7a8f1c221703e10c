"""Undoing what llama.cpp's converter does to a tensor. No weight of a matrix is rounded."""

from typing import Any

import torch
from torch import Tensor

from minipaged_kernels.matrices import Matrix


def unchanged(name: str, tensor: Matrix, config: Any) -> Matrix:
    return tensor


def gpt2(name: str, tensor: Matrix, config: Any) -> Matrix:
    return tensor.T if ".c_" in name and len(tensor.shape) == 2 else tensor


def llama(name: str, tensor: Matrix, config: Any) -> Matrix:
    """RoPE pairs a head's neighbouring dimensions in the file, and i with i + size / 2 here."""
    if ".q_proj." in name or ".k_proj." in name:
        heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
        rows = torch.arange(heads * config.head_dim).view(heads, -1, 2)
        return _reorder(tensor, 0, rows.mT.flatten())
    return tensor


def lfm(name: str, tensor: Matrix, config: Any) -> Matrix:
    return tensor.float()[:, None] if name.endswith("conv.conv.weight") else tensor


def qwen35(name: str, tensor: Matrix, config: Any) -> Matrix:
    if "linear_attn." in name:
        return _gated_delta_net(name.partition("linear_attn.")[2], tensor, config)
    if name.endswith("norm.weight"):  # the file has the factor, and Transformers its excess over 1
        return tensor.float() - 1
    if name.endswith("shared_expert_gate.weight"):
        return tensor.float().reshape(1, -1)
    return tensor


def _gated_delta_net(name: str, tensor: Matrix, config: Any) -> Matrix:
    """The file has the first value head of every key head, then every second one, and so on.
    Here, those of one key head are together."""
    key_heads, size = config.linear_num_key_heads, config.linear_value_head_dim
    heads = torch.arange(config.linear_num_value_heads).view(-1, key_heads).T.flatten()
    values = (heads[:, None] * size + torch.arange(size)).flatten()
    keys = 2 * key_heads * config.linear_key_head_dim  # and queries, which come before the values
    channels = torch.cat([torch.arange(keys), keys + values])
    match name.removesuffix(".weight"):
        case "in_proj_qkv":
            return _reorder(tensor, 0, channels)
        case "conv1d":
            return _reorder(tensor, 0, channels).float()[:, None]
        case "in_proj_z":
            return _reorder(tensor, 0, values)
        case "out_proj":
            return _reorder(tensor, 1, values)
        case "in_proj_a" | "in_proj_b" | "dt_bias":
            return _reorder(tensor, 0, heads)
        case "A_log":  # the file has -exp(A_log)
            if (tensor.float() > 0).any():
                raise ValueError("a rate of decay is above 0")
            return _reorder(tensor, 0, heads).float().neg().log()
    return tensor


def _reorder(tensor: Matrix, axis: int, order: Tensor) -> Matrix:
    if tensor.shape[axis] != len(order):  # picking from a larger one would hide that
        raise ValueError(
            f"it is {tuple(tensor.shape)}, and the header says {len(order)} on axis {axis}"
        )
    is_in_order = torch.equal(order, torch.arange(len(order)))
    return tensor if is_in_order else tensor.index_select(axis, order)
