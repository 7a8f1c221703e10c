"""The CPU back end: Python source that Numba compiles to vector instructions."""

from minipaged_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
