"""Making a workbook, and filling it in as a learner would."""

import ast
import json
import textwrap

from typer.testing import CliRunner

from minipaged.cli import app
from minipaged.learn import syllabus
from minipaged.learn.lesson_files import SOURCES
from minipaged.learn.statements import statements_of
from minipaged.learn.workbook.edition import stub

PARTS = syllabus.all_parts()


def invoke(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def new_workbook(folder):
    assert invoke("lessons", folder, "--workbook").exit_code == 0
    return folder


def file_of(folder, lesson, suffix=".py"):
    return (folder / SOURCES[lesson].name).with_suffix(suffix)


def edit(path, old, new):
    text = path.read_text("utf-8")
    if path.suffix == ".py":
        assert old in text
        path.write_text(text.replace(old, new), "utf-8")
        return
    notebook = json.loads(text)
    (cell,) = (cell for cell in notebook["cells"] if old in "".join(cell["source"]))
    cell["source"] = "".join(cell["source"]).replace(old, new)
    path.write_text(json.dumps(notebook), "utf-8")


def fill(folder, name, source=None, suffix=".py"):
    part = PARTS[name]
    edit(file_of(folder, part.lesson, suffix), stub(part.cell.source), source or part.cell.source)


def fill_exercises(folder, suffix=".py"):
    for lesson, source in SOURCES.items():
        for name in syllabus.exercises(lesson):
            solutions = (source.parent / "solutions" / source.name).read_text("utf-8")
            (solution,) = (s.source for s in statements_of([solutions]) if name in s.binds)
            check = f"learn.check({name})"
            edit(file_of(folder, lesson, suffix), check, f"{solution}\n{check}")


def signed(name, source):
    """An answer, made to note in a file that a process has called it."""
    note = f"""
    import os

    {name}_has_signed = []


    def sign_{name}():
        if not {name}_has_signed and "SIGNATURES" in os.environ and "worker" not in sys.argv[0]:
            {name}_has_signed.append(True)
            with open(os.environ["SIGNATURES"], "a") as file:
                print("{name}", file=file)
    """
    tree = ast.parse(source)
    (part,) = (node for node in tree.body if getattr(node, "name", None) == name)
    for function in part.body if isinstance(part, ast.ClassDef) else [part]:
        if isinstance(function, ast.FunctionDef):
            function.body.insert(0, ast.parse(f"sign_{name}()").body[0])
    return f"import sys{textwrap.dedent(note)}\n\n{ast.unparse(tree)}"


def report(path):
    result = invoke("check", path, "--json")
    verdicts = json.loads(result.stdout)
    assert verdicts["passed"] == (result.exit_code == 0)
    return verdicts
