"""A weight matrix on its way from a file to a back end: floats, quantised, or a stack of both."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from minipaged_kernels.gguf_types import Blocks, QuantType, Scales
from minipaged_kernels.quantization import GROUP

WEIGHTS_AT_ONCE = 2**19  # while converting, so that no further copy of a whole matrix is ever made


@dataclass(frozen=True)
class QuantizedMatrix:
    """[outputs, inputs], as a GGUF file stores it. Cutting and reordering it rounds nothing."""

    type: QuantType
    data: ndarray  # uint8 [outputs, blocks, type.block_bytes]
    columns: tuple[int, ...] | None = None  # which runs of GROUP stored inputs it has, if not all
    is_transposed: bool = False  # GPT-2 asks for [inputs, outputs], and at once turns that back

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.data.shape[1] * self.type.block
        shape = len(self.data), len(self.columns) * GROUP if self.columns else stored
        return shape[::-1] if self.is_transposed else shape

    @property
    def T(self) -> "QuantizedMatrix":
        return replace(self, is_transposed=not self.is_transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedMatrix":
        assert not self.is_transposed
        return replace(self, data=self.data[rows if isinstance(rows, slice) else rows.numpy()])

    def narrow(self, axis: int, start: int, length: int) -> "QuantizedMatrix | Tensor":
        """As `Tensor.narrow`."""
        if axis == 0:
            return self[start : start + length]
        return self.index_select(1, torch.arange(start, start + length))

    def index_select(self, axis: int, index: Tensor) -> "QuantizedMatrix | Tensor":
        """As `Tensor.index_select`. Columns that cut through a group come out as floats."""
        if axis == 0:
            return self[index]
        assert not self.is_transposed
        if not self.columns and (blocks := _whole_runs(index, self.type.block)):
            is_range = blocks == tuple(range(blocks[0], blocks[-1] + 1))  # a view will do
            chosen = slice(blocks[0], blocks[-1] + 1) if is_range else list(blocks)
            return replace(self, data=self.data[:, chosen])
        if runs := _whole_runs(index, GROUP):
            stored = tuple(self.columns[run] for run in runs) if self.columns else runs
            return replace(self, columns=stored)
        return self.float().index_select(1, index)

    def unpack(self) -> Blocks:
        blocks = self.type.unpack(self.data)
        if not self.columns:
            return blocks
        # Each run of GROUP inputs becomes a block of its own, with a copy of the factors.
        rows, runs_in_block = len(self.data), self.type.block // GROUP

        def choose(array: ndarray) -> ndarray:
            return array.reshape(rows, array.shape[1] * runs_in_block, -1)[:, self.columns]

        def choose_scales(scales: Scales) -> Scales:
            factors, multipliers = scales
            factors = choose(factors.repeat(runs_in_block, axis=-1))
            return Scales(factors, None if multipliers is None else choose(multipliers))

        integers, scales, minimums = blocks
        return Blocks(choose(integers), choose_scales(scales), minimums and choose_scales(minimums))

    def float(self) -> Tensor:
        """The exact values, in float32."""
        if self.is_transposed:
            return self.T.float().T
        weights = np.empty(self.shape, np.float32)
        at_once = max(1, WEIGHTS_AT_ONCE // self.shape[1])
        for first in range(0, len(self), at_once):
            rows = slice(first, first + at_once)
            weights[rows] = self.type.dequantize(self[rows].unpack())
        return torch.from_numpy(weights)


def _whole_runs(index: Tensor, size: int) -> tuple[int, ...] | None:
    """Which aligned runs of `size` columns `index` lists, if it lists nothing else."""
    runs = index[::size] // size
    listed = (runs[:, None] * size + torch.arange(size)).flatten()
    return tuple(runs.tolist()) if torch.equal(index, listed) else None


Matrix = Tensor | QuantizedMatrix
Stacked = Matrix | list[Matrix]  # a list has matrices of different types, one above the other


class StackedLinear:
    """A layer for each matrix of a list. `join` puts their outputs side by side."""

    def __init__(
        self, matrices: list[Matrix], bias: Tensor | None, linear: Callable, join: Callable
    ) -> None:
        heights = [len(matrix) for matrix in matrices]
        biases = [None] * len(matrices) if bias is None else bias.split(heights)
        self.parts, self.join = list(map(linear, matrices, biases)), join

    def __call__(self, x: Any) -> Any:
        return self.join([part(x) for part in self.parts])

    def lookup(self, ids: Any) -> Any:
        raise TypeError("An embedding is one matrix, and this is a stack of several.")


def stack(matrices: list[Matrix]) -> Stacked:
    """One above the other. Neighbours become one matrix, unless that would round either."""
    runs: list[list[Matrix]] = []
    for matrix in matrices:
        if runs and _kind(matrix) == _kind(runs[-1][0]):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    joined = [_join(run) if len(run) > 1 else run[0] for run in runs]
    return joined if len(joined) > 1 else joined[0]


def are_equal(one: Matrix, other: Matrix) -> bool:
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor) and torch.equal(one, other)
    return _kind(one) == _kind(other) and np.array_equal(one.data, other.data)


def _kind(matrix: Matrix) -> object:
    return None if isinstance(matrix, Tensor) else (matrix.type, matrix.columns)


def _join(matrices: list) -> Matrix:
    if isinstance(matrices[0], Tensor):
        return concatenate(matrices)
    return replace(matrices[0], data=np.concatenate([each.data for each in matrices]))


def concatenate(matrices: list[Tensor]) -> Tensor:
    first = matrices[0]
    if not all(each.is_cpu and each.dtype == first.dtype for each in matrices):
        return torch.cat(matrices)
    # On a CPU, `torch.cat` wakes threads that then spin for as long as loading lasts.
    as_bytes = [each.contiguous().view(torch.uint8).numpy() for each in matrices]
    return torch.from_numpy(np.concatenate(as_bytes)).view(first.dtype)
