"""The CPU back end: Python source that Numba compiles to vector instructions."""

from minipaged_kernels.cpu.backend import CpuBackend
from minipaged_kernels.cpu.jit import record

__all__ = ["CpuBackend", "record"]
