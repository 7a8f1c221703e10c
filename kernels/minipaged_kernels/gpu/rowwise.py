"""The small operations, fused so that each makes one trip to memory. A program takes one token.

Everything is widened to float32 as it is loaded, and rounded once as it is stored.
"""

import triton
import triton.language as tl

from minipaged_kernels.interface import Activation

SILU = tl.constexpr(Activation.SILU.value)
GELU = tl.constexpr(Activation.GELU.value)
GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
RELU = tl.constexpr(Activation.RELU.value)
SIGMOID = tl.constexpr(Activation.SIGMOID.value)


@triton.jit
def add_norm(
    residual: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LAYER_NORM: tl.constexpr,  # else an RMS norm, which has no mean and no bias
) -> None:
    column = tl.arange(0, PADDED)
    where, is_real = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    y = tl.load(residual + where, is_real, 0.0).to(tl.float32)
    y += tl.load(x + where, is_real, 0.0).to(tl.float32)
    tl.store(residual + where, y, is_real)
    if LAYER_NORM:
        y = tl.where(is_real, y - tl.sum(y, 0) / SIZE, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 0) / SIZE + eps)
    y *= tl.load(weight + column, is_real, 0.0).to(tl.float32)
    if LAYER_NORM:
        y += tl.load(bias + column, is_real, 0.0).to(tl.float32)
    tl.store(out + where, y, is_real)


@triton.jit
def norm_heads(
    qkv: tl.tensor,
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,  # of a row of qkv
    HEADS: tl.constexpr,  # how many to normalise
    HEAD_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    head, dim = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, DIMS)[None, :]
    where, is_real = head * HEAD_SIZE + dim, (head < HEADS) & (dim < HEAD_SIZE)
    row = qkv + tl.program_id(0).to(tl.int64) * WIDTH
    y = tl.load(row + where, is_real, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1) / HEAD_SIZE + eps)[:, None]
    tl.store(row + where, y * tl.load(weight + where, is_real, 0.0).to(tl.float32), is_real)


@triton.jit
def activate(
    x: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,  # of a row of out
    COLUMNS: tl.constexpr,  # rows are long, so several programs share one
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source, is_real = x + token * SIZE * (1 + GATED) + column, column < SIZE
    y = tl.load(source, is_real, 0.0).to(tl.float32)
    if ACTIVATION == SILU:
        y *= sigmoid(y)
    elif ACTIVATION == GELU:
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y *= sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == RELU:
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == SIGMOID:
        y = sigmoid(y)
    if GATED:
        y *= tl.load(source + SIZE, is_real, 0.0).to(tl.float32)
    tl.store(out + token * SIZE + column, y, is_real)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))  # capped, so that exp cannot overflow


@triton.jit
def write_cache(
    qkv: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * (HEADS + 2 * KV_HEADS) * HEAD_SIZE
    angles = rotation + token * HEAD_SIZE
    target = queries + token * HEADS * HEAD_SIZE
    move_heads(source, target, angles, HEADS, HEAD_SIZE, PADDED_HEADS, PADDED_HALF, ROPE)

    slot = tl.load(slots + token)
    if slot >= 0:  # a CUDA graph's spare rows have no slot
        k, v = source + HEADS * HEAD_SIZE, source + (HEADS + KV_HEADS) * HEAD_SIZE
        at = slot * KV_HEADS * HEAD_SIZE
        move_heads(k, keys + at, angles, KV_HEADS, HEAD_SIZE, PADDED_KV_HEADS, PADDED_HALF, ROPE)
        move_heads(v, values + at, angles, KV_HEADS, HEAD_SIZE, PADDED_KV_HEADS, PADDED_HALF, False)


@triton.jit
def move_heads(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:
    """Copy heads as two halves, x and y, rotating each pair (x[i], y[i]) on the way."""
    HALF: tl.constexpr = (HEAD_SIZE + 1) // 2
    head, dim = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    where = head * HEAD_SIZE + dim
    in_x, in_y = (head < HEADS) & (dim < HALF), (head < HEADS) & (dim < HEAD_SIZE - HALF)
    x = tl.load(source + where, in_x, 0.0).to(tl.float32)
    y = tl.load(source + HALF + where, in_y, 0.0).to(tl.float32)
    if ROPE:
        cos = tl.load(angles + dim, dim < HALF, 0.0)
        sin = tl.load(angles + HALF + dim, dim < HALF, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    if target.dtype.element_ty == tl.float16:  # an infinity would make attention NaN
        x, y = limit_to_float16(x), limit_to_float16(y)
    tl.store(target + where, x, in_x)
    tl.store(target + HALF + where, y, in_y)


@triton.jit
def limit_to_float16(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
