"""`minipaged lessons`, `ladder` and `check`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from minipaged.cli.console import printable
from minipaged.cli.options import Model
from minipaged.learn.lesson_files import copy_lessons


def lessons(
    folder: Annotated[Path, typer.Argument(help="Where the notebooks go.")],
    solutions: Annotated[bool, typer.Option("--solutions", help="Copy the answers too.")] = False,
) -> None:
    """Copy the course's notebooks out. Files that are already there are left alone."""
    for path, outcome in copy_lessons(folder, solutions):
        print(printable(f"{outcome:<12}{path}"))
    print(f"Open them with: jupyter lab {folder}")


def ladder(
    model: Model = "openai-community/gpt2",
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each; the median counts.")] = 3,
) -> None:
    """Measure every stage of the course on the same requests."""
    from minipaged import learn

    print(learn.climb_ladder(learn.load(model), repeats))


def check(
    notebook: Annotated[Path, typer.Argument(help="A lesson's .ipynb, filled in.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdicts as JSON.")] = False,
) -> None:
    """Grade a notebook's exercises. It runs the notebook's code. Exits with 1 unless all pass."""
    from minipaged.learn.grading import grade_notebook

    verdicts = grade_notebook(notebook)
    passed = all(verdict.status == "passed" for verdict in verdicts.values())
    if as_json:
        exercises = {name: verdict._asdict() for name, verdict in verdicts.items()}
        print(json.dumps({"notebook": str(notebook), "passed": passed, "exercises": exercises}))
    else:
        for name, (status, hint) in verdicts.items():
            print(printable(f"{name}: {status}. {hint}".strip()))
    if not passed:
        raise typer.Exit(1)
