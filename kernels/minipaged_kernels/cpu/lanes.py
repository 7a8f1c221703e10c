"""Arithmetic built from the vector type: ragged ends, reductions, exp."""

import numpy as np

from minipaged_kernels.cpu.jit import helper, inline
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import (
    Pointer,
    Vector,
    fma,
    lane,
    largest_lane,
    load,
    power_of_two,
    splat,
    store,
    where_less,
    with_lane,
)

ROUNDER = 1.5 * 2.0**23  # floats this large have no fraction, so adding it rounds


@inline
def load_some(source: Pointer, count: int, fill: float) -> Vector:
    """Load at most `count` elements. Lanes past them hold `fill`."""
    if count >= WIDTH:
        return load(source)
    vector = splat(fill)
    for i in range(count):
        vector = with_lane(vector, i, source[i])
    return vector


@inline
def store_some(target: Pointer, count: int, vector: Vector) -> None:
    """Store at most `count` elements."""
    if count >= WIDTH:
        store(target, vector)
    else:
        for i in range(count):
            target[i] = lane(vector, i)


@helper
def largest(values: Pointer, count: int) -> np.float32:
    """The largest of `count` values, ignoring NaN."""
    best = splat(-np.inf)
    for i in range(0, count, WIDTH):
        x = load_some(values + i, count - i, -np.inf)
        best = where_less(best, x, x, best)
    return largest_lane(best)


@inline
def exp(x: Vector) -> Vector:
    """e ** x to float32's precision; exactly 0 below -88. The C library's takes one lane a call."""
    x = where_less(x, splat(-88.0), splat(-88.0), x)
    x = where_less(splat(88.0), x, splat(88.0), x)
    # Split x into n * ln 2 + r, with n whole and |r| < 0.35. Then e ** x = 2 ** n * e ** r.
    rounder = splat(ROUNDER)
    n = fma(x, splat(1.4426950408889634), rounder) - rounder
    r = fma(n, splat(-0.693359375), x)  # ln 2 in two parts, as one float32 is too coarse
    r = fma(n, splat(2.1219444005469057e-4), r)
    series = fma(splat(1 / 5040), r, splat(1 / 720))  # Taylor's, by Horner's rule
    series = fma(series, r, splat(1 / 120))
    series = fma(series, r, splat(1 / 24))
    series = fma(series, r, splat(1 / 6))
    series = fma(series, r, splat(1 / 2))
    series = fma(series, r, splat(1.0))
    return fma(series, r, splat(1.0)) * power_of_two(n)
