"""The wheel, installed away from the checkout."""

import os
import subprocess
import sys

import pytest

from minipaged.bench.processes import http_process
from support.harness import ROOT
from support.servers import Endpoint
from support.workbooks import fill


@pytest.mark.slow
def test_the_wheel_works_with_no_checkout_and_no_compiler(tiny_folder, tmp_path):
    site = tmp_path / "site"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        site,
        ROOT,
    ]
    subprocess.run(install, check=True)
    environment = {"PYTHONPATH": str(site), "PYTHONSAFEPATH": "1", "PATH": ""}

    def python(*arguments):
        command, env = [sys.executable, *map(str, arguments)], os.environ | environment
        run = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return run.stdout

    python("-m", "minipaged", "lessons", "course")
    copied, written = (
        {path.name for path in folder.glob("*.ipynb")}
        for folder in (tmp_path / "course", ROOT / "lessons")
    )
    assert copied == written and "12_speculation.ipynb" in copied
    python("-m", "minipaged", "lessons", "workbook", "--workbook")
    fill(tmp_path / "workbook", "grow")
    script = "import minipaged_kernels; from minipaged import learn\n"
    script += "print(minipaged_kernels, learn.Course().lesson(8).__file__)\n"
    script += "print(learn.Course('workbook').credit('grow'))"
    places, credit = python("-c", script).splitlines()
    assert places.count(str(site)) == 2 and credit == "Yours: grow."
    python("-m", "minipaged", "trace", "Hi", "-m", tiny_folder)
    assert "drawFrame" in (tmp_path / "run.html").read_text("utf-8")
    with http_process([sys.executable, "-m", "minipaged", "serve", tiny_folder], environment) as up:
        assert "drawPool" in Endpoint(up.url).call("/").text
        assert Endpoint(up.url).call("/v1/completions", {"prompt": "Hi"}).status == 200
