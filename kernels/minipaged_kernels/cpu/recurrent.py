"""Recurrent layers. A task copies its part of a state out of the pool, takes it through its
sequence's tokens one by one, and copies it to wherever the batch wants a state written.

The order of the arithmetic is the same wherever a chunk begins, so chunking changes no bit.
"""

import math

import numpy as np
from numba import prange

from minipaged_kernels.cpu.buffers import CACHE_LINE, scratch
from minipaged_kernels.cpu.jit import helper, inline, kernel
from minipaged_kernels.cpu.lanes import load_some, store_some
from minipaged_kernels.cpu.stealing import nothing_taken, share, take
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import (
    Pointer,
    Vector,
    address,
    finish_streams,
    fma,
    load,
    prefetch,
    splat,
    store,
    stream,
)

CHANNELS_PER_TASK = 1024

# The pool, the layer's offset in a state, and the batch's positions, slots, starts and tables.
States = tuple[np.ndarray, int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
Strip = tuple[Pointer, int, int]  # some columns of a head's state, their number, and its rows


@kernel()
def causal_conv(
    x: np.ndarray,  # [tokens, channels]
    weight: np.ndarray,  # [taps, channels]
    bias: np.ndarray,
    pool: np.ndarray,
    offset: int,
    positions: np.ndarray,
    slots: np.ndarray,
    query_starts: np.ndarray,
    block_tables: np.ndarray,
    threads: int,
    out: np.ndarray,  # as x
) -> None:
    """A thread takes the same channels of every sequence, so the shares are equal."""
    for thread in prange(threads):
        states = pool, offset, positions, slots, query_starts, block_tables
        start, stop = share((x.shape[1] + WIDTH - 1) // WIDTH, np.int64(thread), threads)
        _convolve(x, weight, bias, states, start * WIDTH, min(stop * WIDTH, x.shape[1]), out)


@helper
def _convolve(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, states: States, start: int, stop: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    """The state is the last `taps - 1` rows of x: [taps - 1, channels]."""
    pool, offset, positions, slots, query_starts, block_tables = states
    (taps, channels), zero = weight.shape, np.float32(0)
    earlier = scratch(taps, CHANNELS_PER_TASK)

    def inputs(row: int, first_row: int, channel: int) -> Pointer:
        """Of a row of the batch or, before the sequence's first, of the state."""
        if row < first_row:
            return address(earlier) + (row - first_row + taps - 1) * CHANNELS_PER_TASK
        return address(x) + row * channels + channel

    for s in range(len(block_tables)):
        first_row, table = query_starts[s], address(block_tables) + s * block_tables.shape[1]
        for channel in range(start, stop, CHANNELS_PER_TASK):
            count = min(CHANNELS_PER_TASK, stop - channel)
            for row in range(first_row, query_starts[s + 1]):
                for tap in range(taps - 1 if row == first_row else 0):
                    at, local = offset + tap * channels + channel, address(earlier[tap])
                    _read(pool, table, at, count, local, positions[row] == 0)
                for i in range(0, count, WIDTH):
                    total = load_some(address(bias) + channel + i, count - i, zero)
                    for tap in range(taps):
                        source = inputs(row - taps + 1 + tap, first_row, channel) + i
                        w = load_some(
                            address(weight) + tap * channels + channel + i, count - i, zero
                        )
                        total = fma(load_some(source, count - i, zero), w, total)
                    store_some(address(out) + row * channels + channel + i, count - i, total)
                for tap in range(taps - 1 if slots[row] >= 0 else 0):
                    source = inputs(row - taps + 2 + tap, first_row, channel)
                    _write(
                        pool, table + slots[row], offset + tap * channels + channel, count, source
                    )
    finish_streams()


@kernel()
def gated_delta_rule(
    qkv: np.ndarray,
    gates: np.ndarray,  # [tokens, 2 * heads]
    decay_parameters: np.ndarray,  # [2, heads]
    key_heads: int,
    key_size: int,
    pool: np.ndarray,
    offset: int,
    positions: np.ndarray,
    slots: np.ndarray,
    query_starts: np.ndarray,
    block_tables: np.ndarray,
    threads: int,
    out: np.ndarray,  # [tokens, heads * value_size]
) -> None:
    taken = nothing_taken(threads)
    for thread in prange(threads):
        states = pool, offset, positions, slots, query_starts, block_tables
        _delta_tasks(
            np.int64(thread), threads, taken, qkv, gates, decay_parameters, key_heads, key_size,
            states, out,
        )  # fmt: skip


@helper
def _delta_tasks(
    thread: int, threads: int, taken: np.ndarray, qkv: np.ndarray, gates: np.ndarray,
    decay_parameters: np.ndarray, key_heads: int, key_size: int, states: States, out: np.ndarray,
) -> None:  # fmt: skip
    """A task is one head of one sequence.

    The columns of a head's state [key_size, value_size] never mix. So it is stored as strips one
    vector wide, and a strip stays in the L1 cache for all the tokens.
    """
    pool, offset, positions, slots, query_starts, block_tables = states
    heads = decay_parameters.shape[1]
    value_size, keys_width = out.shape[1] // heads, key_heads * key_size
    local = scratch(key_size + 1, WIDTH)
    betas, decays = np.empty(len(qkv), np.float32), np.empty(len(qkv), np.float32)
    for turn in range(threads):
        owner = (thread + turn) % threads
        start, stop = share(len(block_tables) * heads, owner, threads)
        while True:
            task = take(taken, thread, owner, stop - start)
            if task < 0:
                break
            s, head = divmod(start + task, heads)
            first_row, end_row = query_starts[s], query_starts[s + 1]
            table = address(block_tables) + s * block_tables.shape[1]
            rate, bias = decay_parameters[0, head], decay_parameters[1, head]
            for row in range(first_row, end_row):
                betas[row] = 1 / (1 + math.exp(-gates[row, head]))
                decays[row] = math.exp(-rate * _softplus(gates[row, heads + head] + bias))
            if first_row == end_row:  # a graph's spare sequence
                continue
            queries = address(qkv) + head // (heads // key_heads) * key_size
            keys, stride = queries + keys_width, qkv.shape[1]
            for column in range(0, value_size, WIDTH):
                width, value = min(WIDTH, value_size - column), head * value_size + column
                at, count = offset + value * key_size, key_size * width
                _read(pool, table, at, count, address(local), positions[first_row] == 0)
                strip = address(local), width, key_size
                by_key = _look_up(strip, keys + first_row * stride)
                for row in range(first_row, end_row):
                    v = load_some(address(qkv[row]) + 2 * keys_width + value, width, np.float32(0))
                    delta = (v - by_key * splat(decays[row])) * splat(betas[row])
                    q, k = queries + row * stride, keys + row * stride
                    next_k = k + (stride if row + 1 < end_row else 0)
                    for line in range(0, key_size, CACHE_LINE // 4):  # tokens lie far apart
                        prefetch(q + 2 * stride + line)
                        prefetch(k + 3 * stride + line)
                    token = decays[row], delta, q, k, next_k
                    if width == WIDTH:  # as a constant, it makes the loop a quarter faster
                        by_query, by_key = _update((strip[0], np.int64(WIDTH), key_size), *token)
                    else:
                        by_query, by_key = _update(strip, *token)
                    store_some(address(out[row]) + value, width, by_query)
                    if slots[row] >= 0:
                        _write(pool, table + slots[row], at, count, address(local))
    finish_streams()


@inline
def _look_up(strip: Strip, k: Pointer) -> Vector:
    """What the state gives for a key."""
    state, width, key_size = strip
    found = splat(0.0)
    for i in range(key_size):
        found = fma(splat(k[i]), load(state + i * width), found)
    return found


@inline
def _update(
    strip: Strip, decay: np.float32, delta: Vector, q: Pointer, k: Pointer, next_k: Pointer
) -> tuple[Vector, Vector]:
    """state = decay * state + outer(k, delta). The same trip looks up `q` and `next_k` in it."""
    state, width, key_size = strip
    by_query = by_key = splat(0.0)
    for i in range(key_size):
        updated = fma(splat(k[i]), delta, load(state + i * width) * splat(decay))
        store_some(state + i * width, width, updated)
        by_query = fma(splat(q[i]), updated, by_query)
        by_key = fma(splat(next_k[i]), updated, by_key)
    return by_query, by_key


@inline
def _softplus(x: float) -> float:
    return x if x > 20 else math.log1p(math.exp(x))


@helper
def _read(
    pool: np.ndarray, table: Pointer, start: int, count: int, local: Pointer, is_new: bool
) -> None:
    """Floats `start` to `start + count` of a state. A new sequence's blocks hold anything."""
    if is_new:
        for i in range(count):
            local[i] = 0
    done = count if is_new else 0
    while done < count:
        stored, run = _find(pool, table, start + done, count - done)
        _copy(local + done, stored, run)
        done += run


@helper
def _write(pool: np.ndarray, table: Pointer, start: int, count: int, local: Pointer) -> None:
    done = 0
    while done < count:
        stored, run = _find(pool, table, start + done, count - done)
        if (start + done) % WIDTH == pool.shape[1] % WIDTH == run % WIDTH == 0:
            for i in range(0, run, WIDTH):  # a plain store would first read the old contents
                stream(stored + i, load(local + done + i))
        else:
            _copy(stored, local + done, run)
        done += run


@inline
def _find(pool: np.ndarray, table: Pointer, index: int, most: int) -> tuple[Pointer, int]:
    """The lookup that makes a state paged: where a float lies, and how many follow it there."""
    logical, offset = divmod(index, pool.shape[1])
    return address(pool) + table[logical] * pool.shape[1] + offset, min(
        most, pool.shape[1] - offset
    )


@inline
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    whole = count - count % WIDTH
    for i in range(0, whole, WIDTH):
        store(target + i, load(source + i))
    for i in range(whole, count):
        target[i] = source[i]
