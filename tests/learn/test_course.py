"""The worked edition's whole lessons. `make test-slow` runs those marked `slow`."""

import json
import re

import pytest

from minipaged import learn
from minipaged.learn import syllabus
from minipaged.learn.lesson_files import SOURCES
from minipaged.learn.specifications import EXERCISES
from support.lesson_runs import printed, run_notebook, run_script, with_short_simulations

jupytext = pytest.importorskip("jupytext")

each_lesson = pytest.mark.parametrize("lesson", SOURCES)


def assert_ran_well(lesson, text):
    assert re.search(r"same as Hugging Face", text)
    assert text.count("not attempted") == len(syllabus.exercises(lesson))
    assert "Yours" not in text and "Warning" not in text


@each_lesson
def test_the_notebook_is_its_source_with_outputs(lesson):
    path = SOURCES[lesson].with_suffix(".ipynb")
    notebook = json.loads(path.read_bytes())
    cells = [(cell["cell_type"] == "code", "".join(cell["source"])) for cell in notebook["cells"]]
    assert cells == [(c.is_code, c.source) for c in syllabus.cells(lesson)], "Run `make notebooks`."
    assert path.stat().st_size < 1e6
    assert_ran_well(lesson, printed(notebook))


@each_lesson
def test_the_notebook_shows_todays_engine_in_short_excerpts(lesson, capsys):
    notebook = json.loads(SOURCES[lesson].with_suffix(".ipynb").read_bytes())
    for cell in (cell for cell in notebook["cells"] if "show_source(" in "".join(cell["source"])):
        exec("".join(cell["source"]), {"learn": learn})
        excerpts = re.split(r"\n(?=# minipaged)", capsys.readouterr().out)
        for excerpt, output in zip(excerpts, cell["outputs"], strict=True):
            assert excerpt.strip() in "".join(output["data"]["text/markdown"]), (
                "Run `make notebooks`."
            )
            assert 2 < len(excerpt.strip().splitlines()) <= 27


@each_lesson
def test_a_lesson_has_the_courses_form(lesson):
    cells, text = syllabus.cells(lesson), SOURCES[lesson].read_text("utf-8")
    assert all(f"\n# ## {heading}\n" in text for heading in ("Bug hunt", "In vLLM", "Questions"))
    assert text.count("<summary>Answer<") == 1 + 3 and "**Predict.**" in text
    assert all(EXERCISES[name].lesson == lesson for name in syllabus.exercises(lesson))
    assert 2 <= len(syllabus.parts(lesson)) <= 4
    for number, name in enumerate(syllabus.parts(lesson), start=1):
        before = cells[: cells.index(syllabus.parts(lesson)[name].cell)]
        _, section = "\n".join(cell.source for cell in before).split(f"## Part {number}: `{name}`")
        assert 2 <= section.count("<summary>Hint") <= 3


@pytest.mark.slow
@each_lesson
def test_as_a_script_with_a_llama_on_an_ascii_console(lesson, tmp_path, lesson_models):
    script, flags = SOURCES[lesson], ("--model", lesson_models["llama"])
    if lesson == 7:
        script = tmp_path / script.name
        script.write_text(with_short_simulations(SOURCES[7].read_text("utf-8")), "utf-8")
    text = run_script(script, tmp_path, *flags, PYTHONIOENCODING="ascii")
    assert_ran_well(lesson, text)
    saved = re.findall(r"\[saved (.*)\]", text)
    assert saved and all((tmp_path / path).stat().st_size for path in saved)


@pytest.mark.slow
@each_lesson
def test_as_a_notebook_copied_alone(lesson, tmp_path):
    assert_ran_well(lesson, run_notebook(SOURCES[lesson].with_suffix(".ipynb"), tmp_path))


@pytest.mark.slow
def test_lesson_4_without_triton(tmp_path, lesson_models):
    flags = "--model", lesson_models["gpt2"]
    text = run_script(SOURCES[4], tmp_path, *flags, first="sys.modules['triton'] = None; ")
    assert_ran_well(4, text)
    assert text.count("Skipped, as Triton is not available") == 2 and "# 3. Walk" in text
