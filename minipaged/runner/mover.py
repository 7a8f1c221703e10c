"""Carrying out the block manager's moves on the tensors, in any back end's layout."""

from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from minipaged.memory.manager import Move
from minipaged_kernels import Array, Backend


class Mover:
    def __init__(self, backend: Backend, arrays: list[Array]) -> None:
        self.backend = backend
        pools = [torch.as_tensor(array) for array in arrays]  # axis 0 is the block
        # Only the bits matter, and torch cannot index every 16-bit dtype.
        self.pools = [pool.view(torch.int16) if pool.itemsize == 2 else pool for pool in pools]
        self.hosts: list[Tensor] = []  # one for each pool, if blocks can be swapped out

    def reserve_host_blocks(self, count: int) -> None:
        """Not pinned, so that it takes memory only as it is used."""
        self.hosts = [torch.empty(count, *pool.shape[1:], dtype=pool.dtype) for pool in self.pools]

    def move(self, moves: list[Move]) -> None:
        # Consecutive moves of one kind never depend on each other, so they can go together.
        for kind, group in groupby(moves, key=lambda move: move.kind):
            _, sources, targets = zip(*group, strict=True)
            from_tensors = self.hosts if kind == "swap in" else self.pools
            to_tensors = self.hosts if kind == "swap out" else self.pools
            read, write = self._index(sources, from_tensors), self._index(targets, to_tensors)
            for source, target in zip(from_tensors, to_tensors, strict=True):
                target.index_copy_(0, write, source.index_select(0, read).to(target.device))

    def _index(self, blocks: tuple[int, ...], tensors: list[Tensor]) -> Tensor:
        index = np.array(blocks, np.int64)
        return torch.as_tensor(index if tensors is self.hosts else self.backend.array(index))
