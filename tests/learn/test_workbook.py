"""The workbook's files: making them, reading a learner's code from them, and never harming them."""

import json
import os
import re
import runpy
import sys

import pytest

from minipaged import learn
from minipaged.learn.course import syllabus
from minipaged.learn.course.cells import Cell, split_script
from minipaged.learn.course.lesson_files import SOURCES
from minipaged.learn.grading import checker
from minipaged.learn.workbook.edition import as_notebook, stub, workbook_cells
from minipaged.learn.workbook.folder import Folder
from minipaged.learn.workbook.progress import results_of
from support.answers import ANSWERS
from support.lesson_cases import make_case
from support.lesson_runs import run_notebook
from support.workbooks import (
    PARTS,
    edit,
    file_of,
    fill,
    fill_exercises,
    invoke,
    new_workbook,
    report,
)

SLOTS_OF = PARTS["slots_of"].cell.source
WRONG_SLOTS_OF = SLOTS_OF.replace(" + offsets", "")
either_form = pytest.mark.parametrize("suffix", [".py", ".ipynb"])


@pytest.fixture
def folder(tmp_path):
    return new_workbook(tmp_path / "my workbook")


def result(folder, name="slots_of"):
    return results_of(Folder(folder), PARTS[name].lesson, [name])[name]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_cells(folder, lesson, *names, finish=False):
    """A script with these parts of the lesson, and none of its experiments."""
    kept = []
    for cell in split_script(file_of(folder, lesson).read_text("utf-8")):
        is_wanted = any(f'course.check("{name}")' in cell.source for name in names)
        if is_wanted or "learn.start(" in cell.source or {"build", "engine"} & {*cell.tags}:
            kept.append(cell.source)
    script = folder / "short.py"
    script.write_text("\n# %%\n".join([*kept, "course.finish()" * finish]), "utf-8")
    return runpy.run_path(str(script))


@pytest.mark.parametrize("lesson", SOURCES)
def test_both_forms_hold_the_lesson_without_its_solutions(folder, lesson):
    nbformat, jupytext = map(pytest.importorskip, ["nbformat", "jupytext"])
    notebook = nbformat.read(file_of(folder, lesson, ".ipynb"), as_version=4)
    nbformat.validate(notebook)
    script = jupytext.read(file_of(folder, lesson))
    code = [[c.source for c in form.cells if c.cell_type == "code"] for form in (notebook, script)]
    assert code[0] == code[1]
    for part in syllabus.parts(lesson).values():
        taken_out = set(part.cell.source.split("\n")) - set(stub(part.cell.source).split("\n"))
        (cell,) = (cell for cell in code[0] if f'course.check("{part.name}")' in cell)
        assert taken_out and not taken_out & set(cell.split("\n"))
    folded = sum(cell.source.count("<details>") for cell in notebook.cells)
    assert len(re.findall(r"^\*\*\[\d+\] ", script.cells[-1].source, re.MULTILINE)) == folded > 0


def test_an_untouched_workbook_has_nothing_attempted(folder):
    before, verdicts = contents(folder), report(folder)
    assert set(verdicts) == {"passed", "exercises"} and set(PARTS) < set(verdicts["exercises"])
    assert verdicts["exercises"]["grow"] == {"lesson": 3, "status": "not attempted", "hint": ""}
    assert {each["status"] for each in verdicts["exercises"].values()} <= {
        "not attempted",
        "skipped",
    }
    assert contents(folder) == before


@either_form
def test_a_filled_in_lesson_passes(folder, suffix):
    path = file_of(folder, 2, suffix)
    for name in syllabus.parts(2):
        fill(folder, name, suffix=suffix)
    assert not report(path)["passed"]
    edit(path, "learn.check(", f"{syllabus.exercise('pad_cells').cell.source}\nlearn.check(")
    verdicts = report(path)
    assert verdicts["passed"] and list(verdicts["exercises"]) == [*syllabus.parts(2), "pad_cells"]
    row = rf"\n2 +left_pad +passed +02_padded_batching\{suffix}\n"
    assert re.search(row, invoke("check", folder).stdout)


@pytest.mark.exhaustive
@either_form
@pytest.mark.parametrize("style", ["the reference's", "another"])
def test_a_filled_in_workbook_passes(folder, suffix, style):
    for name, part in PARTS.items():
        fill(folder, name, ANSWERS[name][0] if style == "another" else part.cell.source, suffix)
    assert not report(folder)["passed"]
    fill_exercises(folder, suffix)
    assert report(folder)["passed"]


def test_the_learners_parts_run_in_later_lessons_and_in_the_engine(folder, capsys):
    fill(
        folder,
        "grow",
        f"CALLS = []\n{PARTS['grow'].cell.source}".replace(
            "    needed =", "    CALLS.append(0)\n    needed ="
        ),
    )
    fill(folder, "slots_of", WRONG_SLOTS_OF)
    course, (model, jobs, expected) = learn.Course(folder), make_case("llama")
    assert course.lesson(5).generate(model, jobs).outputs == expected
    grow = course.lesson(3).grow
    calls = grow.__globals__["CALLS"]
    in_the_lesson, llm = len(calls), learn.engine_with(model, grow=grow)
    assert learn.run_engine(llm, model, jobs).outputs == expected
    assert len(calls) - in_the_lesson == llm.calls["grow"] > 0 < in_the_lesson
    assert (
        capsys.readouterr().out.count(
            "From lesson 3. Yours: grow. The reference stands in for: BlockPool (not attempted), "
            "slots_of (failed), PagedCache (not attempted).\n"
        )
        == 1
    )


def test_a_grow_that_gives_blocks_back_works_in_the_engine(folder):
    fill(folder, "grow", ANSWERS["grow"][0])
    (model, jobs, expected), grow = make_case("llama"), learn.Course(folder).lesson(3).grow
    llm = learn.engine_with(model, grow=grow, block_size=2, num_blocks=10)
    assert learn.run_engine(llm, model, jobs).outputs == expected
    assert llm.engine.stats().preemptions > 0 == llm.engine.stats().used_blocks


RIGHT = SLOTS_OF.replace("def slots_of", "def inner")


@pytest.mark.parametrize(
    "source",
    [
        f"{RIGHT}\nslots_of = partial(inner)",
        f"import functools\n{SLOTS_OF}\nslots_of = functools.partial(slots_of)",
        f"{RIGHT}\nWAYS = {{}}\nWAYS[1] = inner\ndef slots_of(*a):\n    return WAYS[1](*a)",
        f"def slots_of(*a):\n    return inner(*a)\n# %%\n{RIGHT}",
        "from operator import *\n" + SLOTS_OF.replace("+ offsets", "+ pos(offsets)"),
        f"{WRONG_SLOTS_OF}\n{SLOTS_OF}\nprint(slots_of([1], model, 1))",
        f"# 位置 → slot\n{SLOTS_OF.replace('offsets', 'décalage')}",
        f"@torch.no_grad()\n{SLOTS_OF}",
    ],
    ids=["partial", "rebound", "table", "later helper", "star", "scratch", "unicode", "decorated"],
)
def test_an_answer_is_found_with_whatever_it_needs(folder, source):
    fill(folder, "slots_of", source)
    assert result(folder).verdict == ("passed", "")


RESTARTS = pytest.mark.exhaustive  # each crash costs a new checker, so `make test` keeps one


def body(*lines):
    return "def slots_of(block_table, positions, block_size):\n    " + "\n    ".join(lines)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (body("return ("), "syntax error: '(' was never closed, at `return (`"),
        (body("x = 1", "  y = 2"), "syntax error: unexpected indent"),
        (body("return block_table[9]"), "IndexError at `return block_table[9]`"),
        (body("while True:", "    positions = positions + 0"), "never ends"),
        (body("return slots_of(block_table, positions, block_size)"), "RecursionError"),
        (body("import sys", "sys.exit(0)"), "called exit()"),
        (body("input()"), "EOFError"),
        pytest.param(
            body("raise KeyboardInterrupt"), "crashed Python, or ended it", marks=RESTARTS
        ),
        pytest.param(body("import os", "os._exit(0)"), "crashed Python", marks=RESTARTS),
        (body("import os", "os.abort()"), "crashed Python"),
        (body("positions += 1", "return positions"), "should be"),
        (
            SLOTS_OF.replace("    return", "    block_table.pop()\n    return"),
            "changed `block_table`",
        ),
        (body("return model.shape"), "`model`, which is not defined for it"),
        (body("return course.lesson(3).slots_of"), "Write it yourself"),
        (body("from minipaged import learn"), "Write it yourself"),
        (body("from my_engine.block_tables import slots_of"), "Write it yourself"),
        (f"def Memory(): pass\n{SLOTS_OF}", "already has a `Memory`"),
        (f"SIZE = 1 / 0\n{body('return SIZE')}", "ZeroDivisionError at `SIZE = 1 / 0`"),
        ("slots_of = 3", "not callable"),
        (body("import no_such_module"), "No module named"),
    ],
    ids=lambda value: value.split("\n")[-1].strip()[:30],
)
def test_bad_code_gets_a_message_about_itself_and_harms_nothing_else(folder, source, words):
    fill(folder, "slots_of", source)
    fill(folder, "grow")
    status, hint = result(folder).verdict
    assert status == "failed" and words in hint and "Traceback" not in hint
    assert result(folder, "grow").passed
    model, jobs, expected = make_case("llama")
    assert learn.Course(folder).lesson(4).generate(model, jobs).outputs == expected


def test_code_that_waits_for_ever_is_stopped(folder, monkeypatch):
    fill(folder, "slots_of", body("import time", "time.sleep(1e6)"))
    monkeypatch.setattr(checker, "SECONDS", 1)
    assert result(folder).verdict.hint.startswith("No result in 1 seconds")


def test_a_checker_that_has_left_is_started_again(folder):
    fill(folder, "slots_of", WRONG_SLOTS_OF)
    verdict = result(folder).verdict
    checker.CHECKER._process.kill()
    assert result(folder).verdict == verdict and "offset" in verdict.hint


def test_in_a_script_the_check_line_chooses_what_runs(folder, capsys):
    fill(folder, "BlockPool", ANSWERS["BlockPool"][0])
    fill(folder, "slots_of", WRONG_SLOTS_OF)
    names = run_cells(folder, 3, "BlockPool", "grow", "slots_of", "PagedCache")
    assert hasattr(names["BlockPool"](2), "heap")
    assert names["slots_of"]([7, 2], names["torch"].tensor([5]), 4).tolist() == [9]
    text = capsys.readouterr().out
    assert "BlockPool: passed.\nYour code runs" in text
    assert (
        "slots_of: failed.\n  Add the token's offset" in text and "The reference stands in" in text
    )


def test_a_notebook_that_is_run_out_of_order_and_never_saved(folder):
    start = workbook_cells(4)[1]
    imports = next(cell for cell in workbook_cells(4) if "build" in cell.tags)
    absorb, walk = (
        f'{PARTS[n].cell.source}\n{n} = course.check("{n}")' for n in ("absorb", "walk_table")
    )
    wrong = absorb.replace("total * shrink", "total")
    uses = "print('uses', walk_table.__globals__['absorb'].__code__.co_filename[:12])"
    sources = [wrong, "%%time\npass", walk, uses, "def absorb(:", absorb, uses]
    path = folder / "scratch.ipynb"
    path.write_text(as_notebook([start, imports, *(Cell(source) for source in sources)]), "utf-8")
    text = run_notebook(path, folder, allow_errors=True)
    before, after = re.findall("uses (.*)", text)
    assert before != after == "<your absorb"
    assert (result(folder, "absorb").passed, result(folder, "absorb").where) == (
        True,
        ".unsaved/absorb.py",
    )

    fill(folder, "absorb", wrong.rsplit("\n", 1)[0], ".ipynb")  # saving another attempt outdates it
    assert result(folder, "absorb").verdict.status == "failed"
    assert result(folder, "walk_table").passed


def test_of_two_attempts_one_that_passes_counts_and_else_the_newer(folder):
    fill(folder, "slots_of", WRONG_SLOTS_OF, ".ipynb")
    fill(folder, "slots_of", body("return 0"))
    os.utime(file_of(folder, 3), (0, 0))
    assert result(folder).where.endswith(".ipynb")
    edit(file_of(folder, 3), body("return 0"), SLOTS_OF)
    os.utime(file_of(folder, 3), (0, 0))
    assert result(folder).passed


def test_the_worked_editions_code_is_never_the_learners(folder, tmp_path):
    (folder / "03_worked.py").write_bytes(SOURCES[3].read_bytes())
    assert result(folder).verdict.status == "not attempted"
    invoke("lessons", tmp_path / "worked")
    before = contents(tmp_path / "worked")
    assert not set(report(tmp_path / "worked")["exercises"]) & set(PARTS)
    with pytest.raises(ValueError, match="its own folder"):
        invoke("lessons", tmp_path / "worked", "--workbook")
    assert contents(tmp_path / "worked") == before


def test_copying_again_adds_what_is_missing_and_changes_nothing(folder):
    fill(folder, "grow")
    file_of(folder, 4, ".ipynb").write_text("damaged")
    before = contents(folder)
    file_of(folder, 8).unlink()
    output = invoke("lessons", folder, "--workbook", "--solutions").stdout
    assert output.count("kept yours") == 2 and before.items() <= contents(folder).items()
    assert "return True" in (folder / "solutions/03_block_tables.ipynb").read_text("utf-8")
    verdicts = report(folder)["exercises"]
    assert verdicts["grow"]["status"] == "passed" != verdicts["slots_of"]["status"]
    assert "Cannot read" in verdicts["absorb"]["hint"] and "04_paged" in verdicts["absorb"]["hint"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: re.sub(r"^# %%.*\n", "", text, flags=re.MULTILINE).encode(),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: (
            text.replace('"grow"', "'grow'").replace("workbook=1", "workbook = 1").encode()
        ),
    ],
    ids=["Windows", "no cell markers", "tabs", "reformatted"],
)
def test_a_script_as_people_save_it(folder, save):
    fill(folder, "slots_of")
    path = file_of(folder, 3)
    path.write_bytes(save(path.read_text("utf-8")))
    assert result(folder).passed and result(folder, "grow").verdict.status == "not attempted"


def test_a_later_format_is_refused_by_name(folder):
    edit(file_of(folder, 3), "workbook=1", "workbook=2")
    assert "format 2" in result(folder).verdict.hint
    with pytest.raises(ValueError, match="Upgrade minipaged"):
        run_cells(folder, 3)


def test_a_folder_with_no_lessons(tmp_path):
    with pytest.raises(ValueError, match="has no lessons"):
        invoke("check", tmp_path)
    (tmp_path / "03_block_tables.ipynb").write_text("{")
    with pytest.raises(ValueError, match=r"Cannot read .*03_block_tables"):
        invoke("check", tmp_path)


@pytest.fixture
def import_my_engine(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    yield lambda name: __import__(f"my_engine.{name}", fromlist=["*"])
    for name in [name for name in sys.modules if name.startswith("my_engine")]:
        del sys.modules[name]


def test_my_engine_keeps_each_parts_helpers_apart(folder, import_my_engine):
    clashing = "from {} import {} as op\n\ndef helper(x):\n    return {}\n\n{}"
    grow = (
        PARTS["grow"]
        .cell.source.replace("= needed - len(", "= op(needed, helper(")
        .replace("table)\n    if", "table))\n    if")
    )
    slots = SLOTS_OF.replace("torch.tensor(", "helper(").replace(
        "positions % block_size", "op(positions, block_size)"
    )
    fill(folder, "grow", clashing.format("operator", "sub", "len(x)", grow))
    fill(folder, "slots_of", clashing.format("operator", "mod", "torch.tensor(x)", slots))
    run_cells(folder, 5, finish=True)

    engine, blocks = import_my_engine("continuous_batching"), import_my_engine("block_tables")
    assert {"grow", "slots_of"}.isdisjoint(sys.modules["my_engine"].STAND_INS)
    model, jobs, expected = make_case("llama")
    decoder = import_my_engine("model").Decoder(model.hf)
    mine = engine.Engine(
        decoder, blocks.PagedCache(decoder, 9, 4), blocks.Memory(9, 4), engine.schedule, 5
    )
    sequence = mine.add(jobs[0].prompt, jobs[0].max_new_tokens)
    while mine.running or mine.waiting:
        mine.step()
    assert sequence.token_ids == jobs[0].prompt + expected[0]
    text = (folder / "my_engine/block_tables.py").read_text("utf-8")
    assert text.count("# Yours.") == text.count("# The reference's") == 2
    assert not any(
        re.search("(import|from) minipaged", data.decode())
        for p, data in contents(folder / "my_engine").items()
        if p.suffix == ".py"
    )


def test_my_engine_is_updated_except_where_the_learner_edited_it(folder, capsys):
    package = folder / "my_engine"
    run_cells(folder, 2, finish=True)
    assert not package.exists()
    run_cells(folder, 5, finish=True)
    assert not (package / "sharing.py").exists()
    (package / "paged_kernel.py").write_text("# mine")
    fill(folder, "absorb")
    fill(folder, "grow")
    run_cells(folder, 2, finish=True)
    assert (package / "paged_kernel.py").read_text() == "# mine"
    assert "Kept my_engine/paged_kernel.py" in capsys.readouterr().out
    assert "# Yours" in (package / "block_tables.py").read_text("utf-8")
    manifest = json.loads((package / ".written.json").read_bytes())
    (package / ".written.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(ValueError, match="Upgrade minipaged"):
        run_cells(folder, 5, finish=True)
