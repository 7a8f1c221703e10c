"""Whole workbooks, from the first lesson to `my_engine`."""

import json
import os
import re
import subprocess
import sys

import pytest

from minipaged import SamplingParams
from minipaged.config import DEFAULT_MODEL
from minipaged.learn import load, syllabus
from minipaged.learn.lesson_files import SOURCES
from minipaged.parity import reference_greedy
from support.answers import ANSWERS
from support.harness import generate, harsh_llm
from support.lesson_runs import GPT2, run_notebook, run_script, with_short_simulations
from support.workbooks import PARTS, file_of, fill, fill_exercises, new_workbook, report, signed

pytestmark = [pytest.mark.slow, pytest.mark.triton]

POOL = ["BlockPool", "grow", "slots_of", "PagedCache"]
KERNEL = ["absorb", "walk_table", "flatten"]
SCHEDULER = ["admit", "chunk", "grow_or_preempt"]
USED_FROM_EARLIER = {
    2: ["attention", "attend_over_cache", "decode"],
    3: ["attention", "decode", "left_pad", "positions_of", "next_column"],
    4: ["attention", *POOL],
    5: ["decode", "left_pad", *POOL, *KERNEL],  # the first two on the ladder
    6: [*POOL, *KERNEL, *SCHEDULER],
    7: [*POOL, *KERNEL, *SCHEDULER],
    8: [*POOL, *KERNEL, *SCHEDULER, "CountingPool", "copy_on_write", "look_up_prefix"],
    9: [*POOL, *KERNEL, *SCHEDULER],
    10: [*POOL, *KERNEL, *SCHEDULER, "pass_seconds", "pack"],
    11: [*POOL, *KERNEL, *SCHEDULER],
    12: [*POOL, *KERNEL, *SCHEDULER, "probabilities", "draw_token"],
}
COMPILED = {"triton_walk", "packed_matvec"}  # they cannot write a signature
PROMPTS = ["The capital of France is", "The capital of France was", "夏目漱石の代表作は"]


def new_quick_workbook(path):
    folder = new_workbook(path)
    script = file_of(folder, 7)
    script.write_text(with_short_simulations(script.read_text("utf-8")), "utf-8")
    return folder


def run_in_workbook(folder, lesson, models, **environment):
    model = models["gpt2" if lesson else "llama"]
    return run_script(file_of(folder, lesson), folder.parent, "--model", model, **environment)


def run_my_engine(folder, *arguments, **environment):
    """In a process in which minipaged cannot be imported."""
    script = "import runpy, sys; sys.modules.update(minipaged=None, minipaged_kernels=None)\n"
    script += "runpy.run_module('my_engine', run_name='__main__')"
    command, env = [sys.executable, "-c", script, *map(str, arguments)], os.environ | environment
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")


@pytest.fixture(scope="module")
def expected():
    model = load(DEFAULT_MODEL)
    return [reference_greedy(model.hf, job.prompt, 10).token_ids for job in model.jobs(PROMPTS, 10)]


def assert_is_hugging_face_with_preemption(folder, expected, *flags, **environment):
    sizes = ["--max-tokens", 10, "--block-size", 4, "--num-blocks", 10, "--budget", 8]
    run = run_my_engine(folder, *PROMPTS[::-1], *sizes, "--json", *flags, **environment)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert result["token_ids"] == expected[::-1] and result["preemptions"] > 0
    return result, run.stderr


def test_the_learners_answers_in_another_style_are_what_runs(tmp_path, expected, lesson_models):
    folder = new_quick_workbook(tmp_path / "workbook")
    for name in PARTS:
        answer = ANSWERS[name][0]
        fill(folder, name, answer if name in COMPILED else signed(name, answer))
    fill_exercises(folder)
    for lesson in SOURCES:
        signatures = tmp_path / f"signatures_{lesson}"
        text = run_in_workbook(folder, lesson, lesson_models, SIGNATURES=str(signatures))
        assert not re.search("stands in|not attempted|: failed|reference's", text), text
        assert all(f"{name}: passed." in text for name in syllabus.parts(lesson))
        wanted = {*syllabus.parts(lesson), *USED_FROM_EARLIER.get(lesson, [])} - COMPILED
        assert wanted <= set(signatures.read_text().split())
        assert (folder / "my_engine").exists() == (lesson >= 5)
    assert "43 of 43 parts are yours" in text and report(folder)["passed"]

    signatures = tmp_path / "signatures"
    plain, notes = assert_is_hugging_face_with_preemption(
        folder, expected, SIGNATURES=str(signatures)
    )
    assert "stands in" not in notes
    assert {"rms_norm", "rope", "mlp", *POOL, *KERNEL, *SCHEDULER} == {
        *signatures.read_text().split()
    }
    for flags in (["--prefix-caching"], ["--swap-blocks", 16]):
        result, _ = assert_is_hugging_face_with_preemption(folder, expected, *flags)
        assert result["tokens_computed"] < plain["tokens_computed"]

    flags = PROMPTS[0], "--max-tokens", 10, "--temperature", 2, "--top-k", 9, "--json"
    sampled = json.loads(run_my_engine(folder, *flags, SIGNATURES=str(signatures)).stdout)
    params = SamplingParams(temperature=2, top_k=9, seed=0, max_tokens=10)
    engines = generate(harsh_llm(DEFAULT_MODEL), PROMPTS[0], params).token_ids
    assert sampled["token_ids"] == [engines] != expected[:1]
    assert {"probabilities", "draw_token"} <= set(signatures.read_text().split())

    flags = "one, two, one, two, one", "--max-tokens", 10, "--json"
    plain, guessed = (
        json.loads(run_my_engine(folder, *flags, *more, SIGNATURES=str(signatures)).stdout)
        for more in ([], ["--speculate", 3])
    )
    assert guessed["token_ids"] == plain["token_ids"] and guessed["passes"] < plain["passes"]
    assert set(syllabus.parts(12)) <= set(signatures.read_text().split())


def test_notebooks_that_were_run_but_never_saved(tmp_path, expected, lesson_models):
    folder, draft = new_workbook(tmp_path / "workbook"), new_workbook(tmp_path / "draft")
    lessons = range(6)  # as far as `my_engine`
    written = [name for lesson in lessons for name in syllabus.parts(lesson)]
    for name in written:
        fill(draft, name, ANSWERS[name][0], ".ipynb")
    for lesson in lessons:
        path = file_of(draft, lesson, ".ipynb")
        text = run_notebook(
            path, folder, lambda source: source.replace(GPT2, lesson_models["gpt2"])
        )
        assert "stands in" not in text and "Warning" not in text, text
    assert f"{len(written)} of {len(written)} parts are yours" in text
    _, notes = assert_is_hugging_face_with_preemption(folder, expected)
    assert "stands in" not in notes
    run = run_my_engine(folder, PROMPTS[0][:3], "--triton", "--max-tokens", 1, "--json")
    assert (
        run.stdout
        == run_my_engine(folder, PROMPTS[0][:3], "--max-tokens", 1, "--json").stdout
        != ""
    )


def test_an_untouched_workbook_runs_to_the_end_and_says_what_stood_in(
    tmp_path, expected, lesson_models
):
    folder = new_quick_workbook(tmp_path / "workbook")
    for lesson in SOURCES:
        text = run_in_workbook(folder, lesson, lesson_models)
        assert "Your" not in text and "same as Hugging Face" in text
        for name in syllabus.parts(lesson):
            assert f"{name}: not attempted.\nThe reference stands in for it." in text
        assert all(f"{name} (not attempted)" in text for name in USED_FROM_EARLIER.get(lesson, []))
        if lesson == 5:
            assert "end of its lesson" in run_my_engine(folder, "Hi", "--prefix-caching").stderr
    _, notes = assert_is_hugging_face_with_preemption(folder, expected)
    assert f"The reference stands in for: {', '.join(PARTS)}." in notes
    too_long = run_my_engine(folder, "Hi", "--num-blocks", 1)
    assert too_long.stderr.endswith("error: A prompt and its answer must fit in 16 tokens.\n")
