"""Running a whole lesson, as a script or as a notebook."""

import os
from unittest.mock import patch

from harness import run_python

GPT2, SMALLER_GPT2 = "openai-community/gpt2", "distilbert/distilgpt2"


def printed(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return "".join("".join(output.get("text", "")) for output in outputs)


def run_script(path, folder, *arguments, first="", **environment):
    script = f"import os, runpy, sys; {first}os.chdir({str(folder)!r}); sys.argv[0] = 'lesson'\n"
    script += f"runpy.run_path({str(path)!r}, run_name='__main__')"
    run = run_python("-c", script, *arguments, TRITON_INTERPRET="0", **environment)
    assert run.returncode == 0, run.stderr[-3000:]
    assert "Warning" not in run.stderr
    return run.stdout


def run_notebook(path, folder, edit=str, **options):
    """Without saving it. `edit` may change each cell's source first."""
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = edit(cell.source)
    resources = {"metadata": {"path": str(folder)}}
    with patch.dict(os.environ, TRITON_INTERPRET="0"):
        NotebookClient(notebook, timeout=600, resources=resources, **options).execute()
    return printed(notebook)
