"""How close two ways of computing the same thing must be, for the checks that run at start."""

import torch
from torch import Tensor

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def require_close(name: str, actual: Tensor, expected: Tensor, tolerance: float = 0) -> None:
    size = expected.float().norm().clamp(min=1e-30)  # a padding token may give only zeros
    error = float((actual.float() - expected.float()).norm() / size)
    if not error <= (tolerance or TOLERANCE[expected.dtype]):  # written so that NaN fails
        raise ArithmeticError(f"{name} has a relative error of {error:.1e}")
