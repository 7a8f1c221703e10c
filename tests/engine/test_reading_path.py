"""docs/architecture.md lists every file that a plain request executes."""

import re
import sys
from pathlib import Path

from minipaged import LLM, SamplingParams
from support.harness import ROOT

PACKAGE = ROOT / "minipaged"


def calls_of_a_plain_request(folder):
    """Each (file, function) of ours that runs, once the model is loaded."""
    llm, calls = LLM(folder, device="cpu", num_blocks=64), set()

    def note(frame, event, argument):
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(PACKAGE):
            calls.add((path.relative_to(PACKAGE).as_posix(), frame.f_code.co_qualname))

    previous = sys.gettrace()
    sys.settrace(note)
    try:
        llm.generate(["Paging is a way to", "Hello"], SamplingParams(max_tokens=20, seed=0))
    finally:
        sys.settrace(previous)
    return calls


def test_the_listed_files_are_those_that_run(tiny_folder):
    calls = calls_of_a_plain_request(tiny_folder)
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    section = page.partition("## The reading path")[2].partition("\n## ")[0]
    listed = set(re.findall(r"\]\(\.\./minipaged/(\S+?\.py)\)", section))
    assert listed == {file for file, _ in calls}
    assert ("engine/engine.py", "Engine.step") in calls

    lines = sum(len((PACKAGE / file).read_text("utf-8").splitlines()) for file in listed)
    stated = int(re.search(r"about ([\d,]+) lines", section)[1].replace(",", ""))
    assert abs(lines - stated) <= 100
