"""Finding the lessons, and setting one up."""

import argparse
import functools
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import torch

from minipaged.learn.display import in_notebook
from minipaged.lesson_files import LESSONS
from minipaged_kernels.gpu import has_triton, use_interpreter

_CELL = re.compile(r"^# %%(?P<header>.*)\n(?P<code>(?:(?!# %%).*\n)*)", re.MULTILINE)


def lesson_path(number: int) -> Path:
    for path in LESSONS.glob(f"{number:02}_*.py"):
        return path
    raise ValueError(f"There is no lesson {number}.")


@functools.cache
def lesson(number: int, tag: str = "build") -> ModuleType:
    """What a lesson builds: its cells with this tag, run as a module. The rest is skipped."""
    path = lesson_path(number)
    source = path.read_text(encoding="utf-8")
    module = sys.modules[f"lesson_{number}_{tag}"] = ModuleType(f"lesson_{number}_{tag}")
    module.__file__ = str(path)
    for cell in _CELL.finditer(source):
        if f'"{tag}"' in cell["header"]:
            blank_lines = "\n" * source.count("\n", 0, cell.start("code"))  # keeps line numbers
            exec(compile(blank_lines + cell["code"], path, "exec"), vars(module))
    return module


def model_name(default: str) -> str:
    """In a script, `--model` overrides the default. This also readies the console."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler announces itself
    if in_notebook():
        return default
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=default, help="any GPT-2 or Llama-family model")
    return parser.parse_args().model


def triton_device() -> str | None:
    """Where Triton kernels can run: "cuda", "cpu" (in the interpreter), or None for nowhere."""
    if not has_triton():
        return None
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        return "cuda"
    try:
        use_interpreter()
    except ValueError:  # Triton was imported before, with the interpreter off
        return None
    return "cpu"
