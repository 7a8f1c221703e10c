"""Make each lesson's notebook from its source, and run it: `make notebooks`."""

import sys
from pathlib import Path
from typing import Any

import jupytext
import nbformat
from nbclient import NotebookClient

from minipaged.learn.workbook.edition import KERNEL


def execute(notebook: Any, folder: Path) -> None:
    resources = {"metadata": {"path": str(folder)}}
    NotebookClient(notebook, timeout=600, record_timing=False, resources=resources).execute()


def make(source: Path) -> None:
    notebook = jupytext.read(source)
    notebook.metadata = {"kernelspec": KERNEL}
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"  # rather than random, to keep diffs small
        cell.metadata = {"tags": cell.metadata["tags"]} if "tags" in cell.metadata else {}
    execute(notebook, source.parent)
    for cell in notebook.cells:
        if "outputs" in cell:  # progress notes and warnings belong to one machine
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    nbformat.write(nbformat.from_dict(notebook), source.with_suffix(".ipynb"))
    print(f"Wrote {source.with_suffix('.ipynb').name}")


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("[0-9]*.py")):
        make(Path(path))
