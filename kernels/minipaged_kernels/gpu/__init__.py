"""The GPU back end, in Triton. Importing this package does not import Triton; its modules do."""

import os
import sys
from importlib.util import find_spec


def has_triton() -> bool:
    return find_spec("triton") is not None


def use_interpreter() -> None:
    """Make Triton run kernels in Python on the CPU. It reads the switch when it is imported."""
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    from minipaged_kernels.gpu.interpreter import INTERPRETED

    if not INTERPRETED:
        raise ValueError(
            "Without a GPU, Triton kernels run in its interpreter, and it is too late to switch "
            "that on: Triton is already imported (Transformers does so). Set TRITON_INTERPRET=1 "
            "before starting Python."
        )
