"""Running the cells in which a lesson builds something."""

import functools
import re
import sys
from pathlib import Path
from types import ModuleType

from minipaged.learn.lesson_files import LESSONS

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
