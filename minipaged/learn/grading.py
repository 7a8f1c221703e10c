"""Grading a filled-in notebook without running the lesson around the exercises."""

import ast
import contextlib
import io
import json
import multiprocessing
import re
from pathlib import Path
from typing import Any

from minipaged.checks import explain_failure
from minipaged.learn.exercises import Verdict, grade
from minipaged.learn.specifications import EXERCISES

SECONDS_PER_EXERCISE = 30


def grade_notebook(path: Path) -> dict[str, Verdict]:
    """A verdict for every exercise of each lesson that the notebook has an exercise from."""
    cells = _code_cells(path)
    found = {name for name in EXERCISES if any(_defines(cell, name) for cell in cells)}
    lessons = {EXERCISES[name].lesson for name in found}
    if not lessons:
        raise ValueError(f"{path} defines none of the course's exercises.")
    verdicts = {}
    for name in (name for name, exercise in EXERCISES.items() if exercise.lesson in lessons):
        # In a process of its own, since an answer may loop for ever or exit.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_start_up)
            try:
                verdicts[name] = pool.apply_async(_grade, (name, cells)).get(SECONDS_PER_EXERCISE)
            except multiprocessing.TimeoutError:
                verdicts[name] = Verdict("failed", f"No result in {SECONDS_PER_EXERCISE} seconds.")
    return verdicts


def _code_cells(path: Path) -> list[str]:
    with explain_failure(f"Cannot read {path} as a Jupyter notebook"):
        cells = json.loads(path.read_bytes())["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return [re.sub(r"^(%[%a-z]|![a-z]).*", "", source, flags=re.MULTILINE) for source in sources]


def _defines(cell: str, name: str) -> bool:
    return re.search(rf"^(def +{name}\b|{name} *=)", cell, re.MULTILINE) is not None


def _start_up() -> None:
    """Waiting for this keeps the time of importing torch off the student's clock."""


def _grade(name: str, cells: list[str]) -> Verdict:
    namespace: dict[str, Any] = {"__name__": "__main__"}
    verdict = Verdict("not attempted", "Its function is missing.")
    with contextlib.redirect_stdout(io.StringIO()):
        for cell in cells:
            try:
                statements = ast.parse(cell).body
            except SyntaxError as error:
                if _defines(cell, name):
                    namespace.pop(name, None)
                    verdict = Verdict("failed", f"Its cell has a syntax error: {error}")
                continue
            for statement in filter(_is_definition, statements):
                with contextlib.suppress(Exception):  # it may need the model, which is not loaded
                    exec(compile(ast.Module([statement], []), "<notebook>", "exec"), namespace)
        try:
            return grade(name, namespace[name]) if name in namespace else verdict
        except SystemExit:
            return Verdict("failed", "It called exit().")


def _is_definition(statement: ast.stmt) -> bool:
    """Imports, functions, classes and constants: all that an answer can reasonably need."""
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        is_lambda = isinstance(statement.value, ast.Lambda)
        return is_lambda or not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
