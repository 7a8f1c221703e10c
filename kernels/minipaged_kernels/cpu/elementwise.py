"""The small operations that Llama and GPT-2 do without."""

import numpy as np
from numba import prange

from minipaged_kernels.cpu.jit import FEW_ROWS, kernel
from minipaged_kernels.cpu.lanes import exp, load_some, store_some
from minipaged_kernels.cpu.rowwise import apply_activation, normalise
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import address, splat


@kernel(serial_below=FEW_ROWS)
def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    size = len(weight)
    for row in prange(len(x)):
        for first in range(0, x.shape[1], size):
            source, target = address(x[row]) + first, address(out[row]) + first
            normalise(target, source, np.float32(0), address(weight), size, eps)


@kernel(serial_below=FEW_ROWS)
def add(x: np.ndarray, y: np.ndarray, x_scale: float, y_scale: float, out: np.ndarray) -> None:
    for row in prange(len(x)):
        for i in range(x.shape[1]):
            out[row, i] = x[row, i] * np.float32(x_scale) + y[row, i] * np.float32(y_scale)


@kernel(serial_below=FEW_ROWS)
def gate(x: np.ndarray, gates: np.ndarray, activation: int, out: np.ndarray) -> None:
    size, zero = x.shape[1], np.float32(0)
    each = size // gates.shape[1]  # columns for one gate
    for row in prange(len(x)):
        factors = address(gates[row])
        if each > 1:  # spread them out
            factors = address(out[row])
            for i in range(size):
                out[row, i] = gates[row, i // each]
        for i in range(0, size, WIDTH):
            factor = apply_activation(activation, load_some(factors + i, size - i, zero))
            gated = load_some(address(x[row]) + i, size - i, zero) * factor
            store_some(address(out[row]) + i, size - i, gated)


@kernel(serial_below=2)
def soft_cap(logits: np.ndarray, cap: float) -> None:
    size = logits.shape[1]
    for row in prange(len(logits)):
        for i in range(0, size, WIDTH):
            at, one = address(logits[row]) + i, splat(1.0)
            x = load_some(at, size - i, np.float32(0))
            tanh = one - splat(2.0) / (exp(x * splat(2 / cap)) + one)
            store_some(at, size - i, tanh * splat(cap))
