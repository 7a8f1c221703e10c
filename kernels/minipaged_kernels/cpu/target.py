"""The processor that the kernels are compiled for: its vector width and its instructions."""

import os
import platform

import numba
import torch
from llvmlite import binding

IS_ARM = platform.machine().lower() in ("arm64", "aarch64")


def _find_features() -> set[str]:
    """In LLVM's names. NUMBA_CPU_FEATURES, such as "+avx2,+fma", overrides the real ones."""
    if (listed := numba.config.CPU_FEATURES) is None:
        if IS_ARM:  # LLVM does not ask an Arm processor about its dot products
            has = torch.cpu.get_capabilities()
            return {name for name, key in [("dotprod", "dot"), ("bf16", "bf16")] if has.get(key)}
        listed = binding.get_host_cpu_features().flatten()
    return {name[1:] for name in listed.split(",") if name.startswith("+")}


FEATURES = _find_features()
CONVERTS_FLOAT16 = IS_ARM or "f16c" in FEATURES
HAS_FMA = IS_ARM or "fma" in FEATURES


def _choose_width() -> int:
    """As wide as lets a tile's sums, and their operands, stay in registers."""
    if forced := os.environ.get("MINIPAGED_VECTOR_WIDTH"):
        if forced not in ("8", "16", "32"):
            raise ValueError(f"MINIPAGED_VECTOR_WIDTH must be 8, 16 or 32, not {forced!r}.")
        return int(forced)
    if "avx512f" in FEATURES:
        return 32  # two 16-lane registers
    if "avx" in FEATURES or IS_ARM:
        return 16  # two of AVX's 16 registers, or four of NEON's 32
    return 8


WIDTH = _choose_width()
