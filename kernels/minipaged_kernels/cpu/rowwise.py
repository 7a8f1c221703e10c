"""The small operations. Each makes one trip over a token's row, and treats every row alike."""

import math

import numpy as np
from numba import prange

from minipaged_kernels.cpu.jit import FEW_ROWS, helper, inline, kernel
from minipaged_kernels.cpu.lanes import exp, load_some, store_some
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import (
    Pointer,
    Vector,
    address,
    fma,
    narrow,
    splat,
    sum_lanes,
    where_less,
)
from minipaged_kernels.interface import Activation


@kernel(serial_below=FEW_ROWS)
def add_norm(
    residual: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,  # may be empty
    eps: float,
    centre: bool,  # a layer norm subtracts the mean; an RMS norm does not
    out: np.ndarray,
) -> None:
    size = x.shape[1]
    for row in prange(len(x)):
        for i in range(size):
            residual[row, i] += x[row, i]
        summed, result = address(residual[row]), address(out[row])
        mean = _mean(summed, size) if centre else np.float32(0)
        normalise(result, summed, mean, address(weight), size, eps)
        for i in range(len(bias)):
            out[row, i] += bias[i]


@kernel(serial_below=FEW_ROWS)
def norm_heads(qkv: np.ndarray, weight: np.ndarray, eps: float) -> None:
    count, size = weight.shape
    for row in prange(len(qkv)):
        for index in range(count):
            head = address(qkv[row]) + index * size
            normalise(head, head, np.float32(0), address(weight[index]), size, eps)


@helper
def _mean(x: Pointer, size: int) -> np.float32:
    total = splat(0.0)
    for i in range(0, size, WIDTH):
        total = total + load_some(x + i, size - i, np.float32(0))
    return sum_lanes(total) / np.float32(size)


@helper
def normalise(
    out: Pointer, x: Pointer, mean: np.float32, weight: Pointer, size: int, eps: float
) -> None:
    squares = splat(0.0)
    for i in range(0, size, WIDTH):
        centred = load_some(x + i, size - i, mean) - splat(mean)
        squares = fma(centred, centred, squares)
    scale = np.float32(1 / math.sqrt(sum_lanes(squares) / size + eps))
    for i in range(size):
        out[i] = (x[i] - mean) * scale * weight[i]


@kernel(serial_below=FEW_ROWS)
def activate(x: np.ndarray, activation: int, out: np.ndarray) -> None:
    """Gated when `x` is twice as wide as `out`."""
    size = out.shape[1]
    for row in prange(len(x)):
        source, target = address(x[row]), address(out[row])
        for i in range(0, size, WIDTH):
            y = apply_activation(activation, load_some(source + i, size - i, np.float32(0)))
            if x.shape[1] > size:
                y = y * load_some(source + size + i, size - i, np.float32(0))
            store_some(target + i, size - i, y)


@inline
def apply_activation(activation: int, x: Vector) -> Vector:
    zero, one = splat(0.0), splat(1.0)
    if activation == Activation.SILU.value:
        return x / (one + exp(zero - x))
    if activation == Activation.SIGMOID.value:
        return one / (one + exp(zero - x))
    if activation == Activation.IDENTITY.value:
        return x
    if activation == Activation.GELU_TANH.value:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        u = splat(math.sqrt(2 / math.pi)) * fma(splat(0.044715) * x, x * x, x)
        return x / (one + exp(splat(-2.0) * u))
    if activation == Activation.GELU.value:
        # The normal distribution's tail, by Abramowitz and Stegun's formula 7.1.26.
        z = where_less(x, zero, zero - x, x) * splat(math.sqrt(0.5))
        t = one / fma(splat(0.3275911), z, one)
        series = fma(splat(1.061405429), t, splat(-1.453152027))
        series = fma(series, t, splat(1.421413741))
        series = fma(series, t, splat(-0.284496736))
        series = fma(series, t, splat(0.254829592))
        tail = splat(0.5) * series * t * exp(zero - z * z)
        return x * where_less(x, zero, tail, one - tail)
    return where_less(x, zero, zero, x)


@kernel(serial_below=FEW_ROWS)
def rotation(positions: np.ndarray, frequencies: np.ndarray, scale: float, out: np.ndarray) -> None:
    half = len(frequencies)
    for row in prange(len(positions)):
        for i in range(half):
            angle = np.float64(np.float32(positions[row]) * frequencies[i])
            out[row, i] = math.cos(angle) * scale
            out[row, half + i] = math.sin(angle) * scale


@kernel(serial_below=FEW_ROWS, typed_by=3)
def write_cache(
    qkv: np.ndarray,  # [tokens, (heads + 2 * kv_heads) * head_size]
    rotation: np.ndarray,  # [tokens, head_size], or empty for no RoPE
    slots: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    queries: np.ndarray,  # the result
) -> None:
    _, kv_heads, size, block_size = keys.shape
    heads = queries.shape[1]
    for row in prange(len(qkv)):
        source = address(qkv[row])
        if len(rotation):
            for head in range(heads + kv_heads):
                _rotate(source + head * size, address(rotation[row]), size // 2)
        target = address(queries[row])
        for i in range(heads * size):
            target[i] = source[i]
        block, offset = divmod(slots[row], block_size)
        for head in range(kv_heads if block >= 0 else 0):  # a graph's spare rows have no slot
            key = source + (heads + head) * size
            value = key + kv_heads * size
            for d in range(size):
                keys[block, head, d, offset] = narrow(address(keys), key[d])
            for d in range(size):
                values[block, head, offset, d] = narrow(address(values), value[d])


@kernel(serial_below=FEW_ROWS)
def rotate(heads: np.ndarray, rotation: np.ndarray) -> None:
    size = rotation.shape[1]
    for row in prange(len(heads)):
        for first in range(0, heads.shape[1], size):
            _rotate(address(heads[row]) + first, address(rotation[row]), size // 2)


@inline
def _rotate(head: Pointer, rotation: Pointer, half: int) -> None:
    zero = np.float32(0)
    for i in range(0, half, WIDTH):
        left = half - i
        cos, sin = load_some(rotation + i, left, zero), load_some(rotation + half + i, left, zero)
        x, y = load_some(head + i, left, zero), load_some(head + half + i, left, zero)
        store_some(head + i, left, x * cos - y * sin)
        store_some(head + half + i, left, y * cos + x * sin)
