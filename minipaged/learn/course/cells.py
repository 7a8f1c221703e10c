"""A lesson as a list of cells, whether it is a script in the percent format or a notebook."""

import json
import re
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from minipaged.checks import explain_failure

_MARKER = re.compile(r"^# %%(.*)\n?", re.MULTILINE)
_IPYTHON_COMMAND = re.compile(r"^(%[%a-z]|![a-z]).*", re.MULTILINE)


@dataclass(frozen=True)
class Cell:
    source: str
    is_code: bool = True
    tags: tuple[str, ...] = ()
    line: int = 1  # where it starts in a script


def split_script(text: str) -> list[Cell]:
    before, *pieces = _MARKER.split(text)
    cells = [Cell(before)] if before.strip() else []
    line = before.count("\n") + 2
    for header, body in zip(pieces[::2], pieces[1::2], strict=True):
        is_code = "[markdown]" not in header
        source = body if is_code else re.sub(r"^# ?", "", body, flags=re.MULTILINE)
        cells.append(Cell(source.rstrip(), is_code, tuple(re.findall(r'"(\w+)"', header)), line))
        line += body.count("\n") + 1
    return cells


def read_code(path: Path) -> list[str]:
    """The code cells of a learner's script or notebook."""
    if path.suffix.lower() == ".py":
        with explain_failure(f"Cannot read {path} as a Python script"):
            text = decode_source(path.read_bytes())
        # Every cell, since Python also runs code that was typed under a markdown cell's comments.
        return _MARKER.split(text)[::2]
    with explain_failure(f"Cannot read {path} as a Jupyter notebook"):
        cells = json.loads(path.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return [without_ipython_commands(source) for source in sources]


def without_ipython_commands(source: str) -> str:
    return _IPYTHON_COMMAND.sub("", source.replace("\r\n", "\n"))
