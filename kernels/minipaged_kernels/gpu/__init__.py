"""The GPU back end, in Triton. Importing this package does not import Triton; its modules do."""

import os
import sys
from importlib.util import find_spec

import torch

TURING = (7, 5)  # the T4: the oldest compute capability that our kernels are compiled for
AMPERE = (8, 0)  # the first with bfloat16, and the first on which Triton uses tensor cores


def is_older_than(capability: tuple[int, int], device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < capability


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
