"""Where a lesson is running: in a notebook or as a script, and with or without Triton."""

import argparse
import os
import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import torch

from minipaged_kernels.gpu import has_triton, use_interpreter


def ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")


def prepare_console() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler announces itself
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")


def model_name(default: str) -> str:
    """In a script, `--model` overrides the default."""
    if in_notebook():
        return default
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=default, help="any GPT-2 or Llama-family model")
    return parser.parse_args().model


def triton_device() -> str | None:
    """Where Triton kernels can run: "cuda", "cpu" (in the interpreter), or None for nowhere."""
    if not has_triton():
        return None
    if torch.cuda.is_available() and _passes_self_check():
        return "cuda"
    try:
        use_interpreter()
    except ValueError:  # Triton was imported before, with the interpreter off
        return None
    return "cpu"


def _passes_self_check() -> bool:
    """In another process, since this one could not switch to the interpreter afterwards."""
    command = [sys.executable, "-m", "minipaged_kernels.gpu.self_check"]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if run.returncode:
        cause = run.stderr.strip().rpartition("\n")[2] or f"exit code {run.returncode}"
        print(f"Triton does not work on this GPU ({cause}), so its interpreter will run.")
    return run.returncode == 0


def import_triton() -> tuple[Any, Any]:
    """`triton` and `triton.language`. Without Triton, just enough of them to define a kernel."""
    if not has_triton():
        language = SimpleNamespace(tensor=Any, constexpr=Any)
        return SimpleNamespace(jit=lambda function: function), language
    import triton

    return triton, triton.language
