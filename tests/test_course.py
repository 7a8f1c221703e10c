"""Whole lessons, as scripts and as notebooks. `make test-slow` runs those marked `slow`."""

import json
import re
import runpy

import pytest

from harness import run_python
from minipaged.config import DEFAULT_MODEL
from minipaged.learn import style
from minipaged.learn.course import LESSONS, lesson_path

jupytext = pytest.importorskip("jupytext")

each_lesson = pytest.mark.parametrize(
    "source", [*map(lesson_path, range(1, 9))], ids=lambda p: p.stem
)


def printed(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return "".join("".join(output.get("text", "")) for output in outputs)


def assert_ran_well(text):
    assert "same as Hugging Face" in text
    assert text.count("not attempted") == 2


@each_lesson
def test_the_notebook_is_its_source_with_outputs(source):
    path = source.with_suffix(".ipynb")
    notebook = json.loads(path.read_bytes())
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in notebook["cells"]]
    expected = [(cell.cell_type, cell.source) for cell in jupytext.read(source).cells]
    assert cells == expected, "Run `make notebooks`."
    assert path.stat().st_size < 1e6
    assert_ran_well(printed(notebook))


@each_lesson
def test_the_notebook_shows_todays_engine(source, capsys):
    from minipaged.learn import show_source

    notebook = json.loads(source.with_suffix(".ipynb").read_bytes())
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    shown = [
        "".join(o["data"]["text/markdown"]) for o in outputs if "text/markdown" in o.get("data", {})
    ]
    targets = re.findall(r'show_source\("(.*)"\)', source.read_text("utf-8"))
    for target, text in zip(targets, shown, strict=True):
        show_source(target)
        assert capsys.readouterr().out.strip() in text, "Run `make notebooks`."


@pytest.mark.filterwarnings("error:Glyph")
def test_without_a_japanese_font_a_token_is_its_code(monkeypatch, tmp_path):
    monkeypatch.setattr(style, "JAPANESE_FONTS", [])
    monkeypatch.setattr(style, "_fonts", style._fonts.__wrapped__)
    figure, (axes,) = style.figure(1)
    for label in ("夏", "$a^$"):
        style.token(axes, 0.5, 0.5, label, 10)
    figure.savefig(tmp_path / "tokens.png")
    assert [text.get_text() for text in axes.texts] == ["590F", "$a^$"]


def run_script(source, folder, *arguments, first="", **environment):
    script = f"import os, runpy, sys; {first}os.chdir({str(folder)!r}); sys.argv[0] = 'lesson'\n"
    script += f"runpy.run_path({str(source)!r}, run_name='__main__')"
    run = run_python("-c", script, *arguments, TRITON_INTERPRET="0", **environment)
    assert run.returncode == 0, run.stderr[-3000:]
    assert "Warning" not in run.stderr
    assert_ran_well(run.stdout)
    return run.stdout


@pytest.mark.slow
@each_lesson
def test_as_a_script_with_a_llama_on_an_ascii_console(source, tmp_path):
    text = run_script(source, tmp_path, "--model", DEFAULT_MODEL, PYTHONIOENCODING="ascii")
    saved = re.findall(r"\[saved (.*)\]", text)
    assert saved and all((tmp_path / path).stat().st_size for path in saved)


@pytest.mark.slow
@each_lesson
def test_as_a_notebook_copied_alone(source, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    notebook = jupytext.read(source.with_suffix(".ipynb"))
    runpy.run_path(str(LESSONS / "make_notebooks.py"))["execute"](notebook, tmp_path)
    assert_ran_well(printed(notebook))
    assert "Warning" not in printed(notebook)


@pytest.mark.slow
def test_lesson_4_without_triton(tmp_path):
    text = run_script(lesson_path(4), tmp_path, first="sys.modules['triton'] = None; ")
    assert text.count("Skipped, as Triton is not available") == 3
    assert "twin_attention equals" in text and "def attend(" in text
