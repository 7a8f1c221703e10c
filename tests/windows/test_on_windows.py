"""What a Windows user runs, as real processes. Collected only on Windows, which may be Wine."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest

from support.commands import invoke
from support.harness import (
    assert_matches_hf,
    generate,
    greedy,
    harsh_llm,
    python_environment,
)
from support.servers import server_process
from support.tiny import random_ids, tiny_model
from support.workbooks import PARTS, edit, file_of, fill, new_workbook

AWKWARD = "Zoë 君達"  # a space, a letter that cp1252 has, and two that it lacks


@pytest.fixture(scope="module")
def model(tiny_folder, tmp_path_factory):
    return shutil.copytree(tiny_folder, tmp_path_factory.mktemp("model") / AWKWARD)


def minipaged(*arguments):
    """Its output is a pipe in the system's code page, as after `>` in a terminal."""
    environment = python_environment() | {"PYTHONIOENCODING": "", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "minipaged", *map(str, arguments)]
    return subprocess.run(
        command, env=environment, capture_output=True, encoding="locale", timeout=600
    )


def test_verify(model):
    run = minipaged("verify", model)
    assert run.returncode == 0, run.stderr
    assert "4 of 4 answers equal" in run.stdout


def test_check_tells_a_right_part_from_a_wrong_one(tmp_path):
    folder = new_workbook(tmp_path / AWKWARD)
    fill(folder, "grow")
    fill(folder, "slots_of", PARTS["slots_of"].cell.source.replace(" + offsets", ""))
    edit(file_of(folder, 3), "def grow(sequence", f"# {AWKWARD}\ndef grow(sequence")
    assert b"\r\n" in file_of(folder, 3).read_bytes()
    run = minipaged("check", file_of(folder, 3))
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "grow: passed" in run.stdout and "Add the token's offset" in run.stdout


def test_a_batch_file_as_excel_saves_it(model, tmp_path):
    prompts = ["Paging is", AWKWARD, "two\nlines"]
    rows = ["prompt", *(f'"{prompt}"' for prompt in prompts), ""]
    source, results = tmp_path / f"{AWKWARD}.csv", tmp_path / f"{AWKWARD}.jsonl"
    source.write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    command = "generate", "-m", model, "--max-tokens", 5, "--input", source, "--output", results
    run = minipaged(*command)
    assert run.returncode == 0, run.stderr
    written = results.read_bytes()
    records = sorted(map(json.loads, written.splitlines()), key=lambda record: record["line"])
    llm = harsh_llm(model)
    assert [r["text"] for r in records] == [generate(llm, p, greedy(5)).text for p in prompts]
    assert invoke(*command).exit_code == 0 and results.read_bytes() == written


def test_two_ranks():
    model, others = tiny_model("llama"), set(psutil.Process().children())
    with harsh_llm(model, tensor_parallel_size=2) as llm:
        assert_matches_hf(llm, model, [random_ids(9), random_ids(20, seed=1)], 12)
        (worker,) = set(psutil.Process().children()) - others
    assert not worker.is_running()


def test_the_server(model):
    expected = generate(harsh_llm(model), AWKWARD, greedy(9)).text
    asked = {"model": "tiny", "prompt": AWKWARD, "max_tokens": 9, "temperature": 0}
    with server_process(model) as server:
        complete = server.client().completions.create
        assert complete(**asked).choices[0].text == expected
        assert "".join(c.choices[0].text for c in complete(**asked, stream=True)) == expected
        assert server.call("/").status == 200
        # On Windows, SO_REUSEADDR would let a second server take the port.
        with pytest.raises(ValueError, match="Cannot listen"):
            invoke("serve", "no-such-model", "--port", server.port)
