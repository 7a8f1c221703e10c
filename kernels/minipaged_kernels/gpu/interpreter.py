"""The two places where Triton's interpreter needs something other than the compiler does."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

# Triton's own library functions show how the switch stood when Triton was imported.
INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


def _count_by_hand(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# Triton 3.6's interpreter cannot `range` over a loaded value. A `while` in the kernel would do,
# but the compiler overlaps loads with arithmetic only in `for` loops.
steps = _count_by_hand if INTERPRETED else tl.range


def dot_dtype(dtype: torch.dtype) -> Any:
    """What `tl.dot` should be fed. The interpreter's bfloat16 arithmetic is silently wrong."""
    if dtype == torch.bfloat16:
        return tl.float32 if INTERPRETED else tl.bfloat16
    return tl.float16 if dtype == torch.float16 else tl.float32
