"""Drawing tokens without sorting the vocabulary.

Top-k and top-p both keep the tokens within some gap of the best logit. Bisection finds that gap in
31 vectorised passes, which is many times quicker than one sort.
"""

import numpy as np
from numba import prange

from minipaged_kernels.cpu.jit import FEW_ROWS, helper, kernel
from minipaged_kernels.cpu.lanes import exp, largest, load_some
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import address, load, splat, store, sum_lanes, where_less

INFINITY_BITS = 0x7F800000


@kernel(serial_below=FEW_ROWS)
def penalise(
    logits: np.ndarray, token_ids: np.ndarray, ends: np.ndarray, penalties: np.ndarray
) -> None:
    for index in prange(len(logits)):
        row = np.int64(index)
        for i in range(ends[row - 1] if row else 0, ends[row]):
            logit, penalty = logits[row, token_ids[i]], penalties[row]
            logits[row, token_ids[i]] = logit * penalty if logit < 0 else logit / penalty


@kernel(serial_below=FEW_ROWS)
def mask_logits(rows: np.ndarray, bitmasks: np.ndarray, logits: np.ndarray) -> None:
    size = logits.shape[1]
    for i in prange(len(rows)):
        row, bitmask = logits[rows[i]], bitmasks[i]
        for byte in range(size // 8):
            bits = bitmask[byte]
            for bit in range(8):  # a fixed length, so that it becomes one vector operation
                token = 8 * byte + bit
                row[token] = row[token] if bits & (1 << bit) else np.float32(-np.inf)
        for token in range(size // 8 * 8, size):
            if not bitmask[token // 8] & (1 << token % 8):
                row[token] = -np.inf


@kernel(serial_below=2)
def sample(logits: np.ndarray, draws: np.ndarray, tokens: np.ndarray) -> None:
    for row in prange(len(logits)):
        tokens[row] = _sample_row(logits[row], draws[row])


@helper
def _sample_row(logits: np.ndarray, draw: np.ndarray) -> int:
    temperature, top_k, top_p, min_p, uniform = draw
    size = len(logits)
    best = largest(address(logits), size)
    has_nan = False
    for token in range(size):
        has_nan |= logits[token] != logits[token]
    if has_nan or best == -np.inf:
        return -1
    if temperature == 0 or best == np.inf:
        token = 0
        while logits[token] != best:
            token += 1
        return token

    padded = (size + WIDTH - 1) // WIDTH * WIDTH
    gaps, weights = np.empty(padded, np.float32), np.empty(padded, np.float32)
    for i in range(0, size, WIDTH):
        gap = splat(best) - load_some(address(logits) + i, size - i, -np.inf)
        store(address(gaps) + i, gap)
        store(address(weights) + i, exp(gap / splat(-temperature)))  # the best token weighs 1

    widest = np.float32(np.inf)
    if top_k < size:
        widest = _narrowest_gap(gaps, np.ones(padded, np.float32), top_k)
    if top_p < 1:
        mass = np.float32(top_p * _mass_within(gaps, weights, widest))
        widest = min(widest, _narrowest_gap(gaps, weights, mass))

    # Lay the weights end to end, and see on which one the random point falls.
    total = 0.0
    for token in range(size):
        kept = (gaps[token] <= widest) & (weights[token] >= min_p)
        weights[token] = weights[token] if kept else np.float32(0)
        total += weights[token]
    point = uniform * total
    token, end = 0, np.float64(weights[0])
    while end <= point and token < size - 1:
        token += 1
        end += weights[token]
    return token


@helper
def _narrowest_gap(gaps: np.ndarray, weights: np.ndarray, mass: float) -> np.float32:
    """The least gap within which the weights add up to `mass`."""
    # Positive floats are ordered as their bits are, so bisecting the bits is exact.
    low, high = 0, INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _mass_within(gaps, weights, np.int32(middle).view(np.float32)) >= mass:
            high = middle
        else:
            low = middle + 1
    return np.int32(low).view(np.float32)


@helper
def _mass_within(gaps: np.ndarray, weights: np.ndarray, widest: np.float32) -> np.float32:
    total = zero = splat(0.0)
    for i in range(0, len(gaps), WIDTH):
        gap, weight = load(address(gaps) + i), load(address(weights) + i)
        total = total + where_less(splat(widest), gap, zero, weight)
    return sum_lanes(total)
