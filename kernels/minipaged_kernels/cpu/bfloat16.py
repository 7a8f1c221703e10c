"""Linear layers with bfloat16 products. A 32-bit word holds two neighbouring inputs."""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from minipaged_kernels.cpu import formats
from minipaged_kernels.cpu.jit import FEW_ROWS, kernel
from minipaged_kernels.cpu.linear import Float32Linear, as_format
from minipaged_kernels.cpu.target import WIDTH
from minipaged_kernels.cpu.vector import address, narrow


class Bfloat16Linear(Float32Linear):
    """Weights and inputs are rounded to bfloat16. Sums and outputs are float32."""

    has_wide_tile = False

    def pack(self, rows: Tensor) -> np.ndarray:
        pairs = F.pad(rows.to(torch.bfloat16), (0, self.inputs % 2)).unflatten(0, (-1, WIDTH))
        return as_format(pairs, formats.BFLOAT16_PAIRS).swapaxes(1, 2)

    def prepare(self, x: np.ndarray) -> np.ndarray:
        words = np.empty((len(x), self.panels.shape[1]), np.float32)
        round_rows(x, words)
        return words

    def unpack(self, ids: np.ndarray, out: np.ndarray) -> None:
        unpair_rows(self.panels, ids, out)


@kernel(serial_below=4 * FEW_ROWS)
def round_rows(x: np.ndarray, words: np.ndarray) -> None:
    for row in prange(len(x)):
        source, target = x[row], words[row].view(np.uint16)
        target[-1] = 0  # pads an odd row
        for k in range(len(source)):
            target[k] = narrow(address(target), source[k])


@kernel(serial_below=FEW_ROWS)
def unpair_rows(panels: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    for row in prange(len(ids)):
        panel, lane = divmod(ids[row], WIDTH)
        for k in range(out.shape[1]):
            half = panels[panel, k // 2, lane] >> (k % 2 * 16)
            out[row, k] = np.int32(half << 16).view(np.float32)
