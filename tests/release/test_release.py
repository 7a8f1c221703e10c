"""What programs, notebooks and files made with an earlier release rely on.

The files in `stored/` were written by that release. Never write them with later code.
"""

import json
import pkgutil
import runpy
import shutil
import sys
from functools import partialmethod

import pytest
import torch
import typer
from typer.testing import CliRunner

from minipaged import learn
from minipaged.cli import app
from minipaged.learn.specifications import EXERCISES
from minipaged_kernels.cpu import CpuBackend
from minipaged_kernels.reference import ReferenceBackend
from support.harness import ROOT
from support.released_cases import seeded_samples

RELEASED = ROOT / "tests" / "release" / "stored"
BENCHMARKS = {
    "chatting": ["--users", "--thinking"],
    "cpu_kernels": ["--layers", "--repeats"],
    "gpu": ["--toy", "--peer-seconds", "--json"],
    "plot": ["picture", "results"],
    "replicas": ["--repeats", "--requests"],
    "shapes": ["name", "folder"],
}


def stored(name):
    return json.loads((RELEASED / f"{name}.json").read_bytes())


NOTEBOOKS = stored("notebooks")


@pytest.mark.parametrize("target", NOTEBOOKS["imports"])
def test_what_the_notebooks_import(target):
    module, name = target.split(":")
    first, *rest = name.split(".")
    namespace = {}
    exec(f"from {module} import {first}", namespace)
    assert pkgutil.resolve_name(target) and all(hasattr(namespace[first], each) for each in rest)


@pytest.mark.parametrize("target", NOTEBOOKS["show_source"])
def test_the_source_that_the_notebooks_show(target, capsys):
    learn.show_source(target)
    where, first_line, *body = capsys.readouterr().out.splitlines()
    assert where.endswith(".py") and first_line.startswith(("class ", "def ")) and len(body) > 10


@pytest.mark.parametrize(("number", "names"), NOTEBOOKS["lessons"].items())
def test_what_the_notebooks_take_from_earlier_lessons(number, names):
    assert set(names) <= set(vars(learn.lesson(int(number))))


def test_the_exercises_are_still_graded():
    assert set(NOTEBOOKS["exercises"]) <= set(EXERCISES)


def test_a_lessons_own_sequence_can_be_flattened():
    from minipaged.runner import flatten
    from minipaged.sequence import Chunk

    sequence = learn.lesson(5).Sequence([1, 2, 3, 4, 5, 6], 5, [7, 2])
    batch = flatten([Chunk(sequence, 5, 6)], 4)
    assert [column.tolist() for column in batch] == [[6], [5], [9], [0, 1], [6], [[7, 2]]]


@pytest.fixture(params=[0, -1e-4, 1e-4])
def rounding_error(request, monkeypatch):
    """Tilts the logits by more than rounding differs between processors or thread counts.

    A pinned draw that lies close to the boundary between two tokens then fails everywhere, and not
    only on some machines. Give such a case another seed, and have the release write it again.
    """

    tilted_steps = []

    def tilted_sample(backend, logits, draws, sample):
        tilted_steps.append(len(draws))
        tilt = request.param * torch.linspace(-1, 1, logits.shape[1], device=logits.device)
        return sample(backend, logits + tilt, draws)

    for kind in (ReferenceBackend, CpuBackend):
        monkeypatch.setattr(kind, "sample", partialmethod(tilted_sample, sample=kind.sample))
    yield
    assert tilted_steps


def test_a_seed_gives_the_same_tokens(backend, rounding_error):
    assert seeded_samples(backend) == stored("samples")


@pytest.mark.hub
def test_stored_batch_results_resume(tmp_path, rounding_error):
    for name in ("prompts.jsonl", "results.jsonl"):
        shutil.copy(RELEASED / name, tmp_path)
    results = tmp_path / "results.jsonl"
    records = results.read_bytes().splitlines(keepends=True)
    results.write_bytes(b"".join(records[:2]) + records[2][:30])
    flags = ["-m", "distilbert/distilgpt2", "--max-tokens", 6, "--seed", 3, "--temperature", 0.8]
    flags += ["--device", "cpu"]
    files = ["--input", tmp_path / "prompts.jsonl", "--output", results]
    run = CliRunner().invoke(app, [*map(str, ["generate", *flags, *files])], catch_exceptions=False)
    assert "4 results, 2 of them from an earlier run" in run.stdout
    assert results.read_bytes() == b"".join(records)


@pytest.mark.parametrize(("name", "flags"), stored("commands").items())
def test_every_command_keeps_its_flags(name, flags):
    parameters = typer.main.get_command(app).commands[name].params
    assert set(flags) <= {flag for each in parameters for flag in each.opts + each.secondary_opts}


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize(("name", "arguments"), BENCHMARKS.items())
def test_the_documented_benchmarks_start(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as exit:
        runpy.run_module(f"minipaged.bench.{name}", run_name="__main__")
    text = capsys.readouterr().out
    assert exit.value.code == 0 and all(argument in text for argument in arguments)
