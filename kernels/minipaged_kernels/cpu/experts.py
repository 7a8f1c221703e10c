"""A mixture of experts. Rows are sorted by expert, so only chosen experts are read, each once.

Routing and sorting are kernels too: a replayed step repeats only kernels.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numba import prange
from numpy.typing import DTypeLike

from minipaged_kernels.cpu.buffers import Arena
from minipaged_kernels.cpu.jit import ALWAYS, FEW_ROWS, kernel
from minipaged_kernels.cpu.linear import PackedLinear, join_columns, without_padding
from minipaged_kernels.experts import SIGMOID_EPS
from minipaged_kernels.matrices import Matrix, QuantizedMatrix, Stacked

Pack = Callable[[Matrix, Arena], PackedLinear]


class Stack(Arena):
    """One matrix of every expert, packed as any linear layer is, but side by side in one array.

    To each layer that is packed, it is the arena: it hands out that expert's place.
    """

    kind: str
    first: PackedLinear  # all are alike, so it multiplies for every one

    def __init__(self, count: int, arena: Arena) -> None:
        super().__init__()
        self.count, self.arena, self.filled = count, arena, 0

    def append(self, matrix: Matrix, pack: Pack) -> None:
        kind = matrix.type.name if isinstance(matrix, QuantizedMatrix) else "floats"
        if self.filled and kind != self.kind:  # two types may take the same room
            raise ValueError(f"The experts of one layer differ: {self.kind} and {kind}.")
        layer, self.kind = pack(matrix, self), kind
        self.first, self.filled = self.first if self.filled else layer, self.filled + 1

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        if not self.filled:
            self.panels = self.arena.empty((self.count, *shape), dtype)
        if self.panels.shape[1:] != shape or self.panels.dtype != dtype:
            raise ValueError("The experts of one layer differ in their shape or their dtype.")
        return self.panels[self.filled]

    def multiply(self, x: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Rows `starts[e]` to `starts[e + 1]` go through expert e."""
        out = np.empty((len(x), len(self.first.bias)), np.float32)
        self.first.multiply_grouped(self.panels, x, starts, out)
        return without_padding(out, self.first.outputs)


class PackedExperts:
    def __init__(
        self,
        matrices: Iterable[tuple[Stacked, Matrix]],
        count: int,
        pack: Pack,
        arena: Arena,
        activate: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.gate_up: list[Stack] = []  # two, if gate and up are quantised differently
        self.down, self.activate = Stack(count, arena), activate
        for gate_up, down in matrices:
            parts = gate_up if isinstance(gate_up, list) else [gate_up]
            self.gate_up = self.gate_up or [Stack(count, arena) for _ in parts]
            for stack, part in zip(self.gate_up, parts, strict=True):
                stack.append(part, pack)
            self.down.append(down, pack)

    def __call__(self, x: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        starts, places = np.empty(self.down.count + 1, np.int64), np.empty(chosen.shape, np.int64)
        sort_by_expert(chosen, starts, places)
        rows = np.empty((chosen.size, x.shape[1]), np.float32)
        scatter_rows(x, places, rows)
        inner = self.activate(join_columns([each.multiply(rows, starts) for each in self.gate_up]))
        out = np.empty(x.shape, np.float32)
        combine(places, weights, self.down.multiply(inner, starts), out)
        return out


@kernel(serial_below=FEW_ROWS)
def route(
    logits: np.ndarray,  # [tokens, experts]
    uses_sigmoid: bool,
    bias: np.ndarray,
    normalises: bool,
    scales: np.ndarray,
    chosen: np.ndarray,  # [tokens, top_k]
    weights: np.ndarray,  # likewise
) -> None:
    experts, top_k = logits.shape[1], chosen.shape[1]
    for row in prange(len(logits)):
        scores, is_left = np.empty(experts, np.float32), np.ones(experts, np.bool_)
        largest, total = max(logits[row]), 0.0
        for expert in range(experts):
            x = logits[row, expert]
            scores[expert] = 1 / (1 + math.exp(-x)) if uses_sigmoid else math.exp(x - largest)
            total = total + scores[expert]
        for expert in range(0 if uses_sigmoid else experts):
            scores[expert] /= total

        chosen_total = SIGMOID_EPS if uses_sigmoid else 0.0
        for rank in range(top_k):
            best = -1  # some expert is chosen even if the scores are NaN
            for e in range(experts):
                if is_left[e] and (best < 0 or scores[e] + bias[e] > scores[best] + bias[best]):
                    best = e
            chosen[row, rank], is_left[best] = best, False
            chosen_total = chosen_total + scores[best]
        for rank in range(top_k):
            best = chosen[row, rank]
            weights[row, rank] = scores[best] / (chosen_total if normalises else 1) * scales[best]


@kernel(serial_below=ALWAYS)
def sort_by_expert(chosen: np.ndarray, starts: np.ndarray, places: np.ndarray) -> None:
    """A counting sort. Each choice gets its place among rows `starts[e]` to `starts[e + 1]`."""
    tokens, top_k = chosen.shape
    for expert in range(len(starts)):
        starts[expert] = 0
    for token, rank in np.ndindex(tokens, top_k):
        places[token, rank] = starts[chosen[token, rank] + 1]
        starts[chosen[token, rank] + 1] += 1
    for expert in range(1, len(starts)):
        starts[expert] += starts[expert - 1]
    for token, rank in np.ndindex(tokens, top_k):
        places[token, rank] += starts[chosen[token, rank]]


@kernel(serial_below=FEW_ROWS)
def scatter_rows(x: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    for token in prange(len(x)):
        for place in places[token]:
            for i in range(x.shape[1]):
                out[place, i] = x[token, i]


@kernel(serial_below=FEW_ROWS)
def combine(places: np.ndarray, weights: np.ndarray, outputs: np.ndarray, out: np.ndarray) -> None:
    """A token's experts are summed in its own order of choice, whatever else is in the batch."""
    for token in prange(len(places)):
        for i in range(out.shape[1]):
            out[token, i] = 0
        for rank in range(places.shape[1]):
            place, weight = places[token, rank], weights[token, rank]
            for i in range(out.shape[1]):
                out[token, i] += weight * outputs[place, i]
