import json
import sys

import pytest
import torch
from typer.testing import CliRunner

from minipaged import parity
from minipaged.bench import measure, overhead
from minipaged.bench.cpu_kernels import CASES
from minipaged.bench.limit import least_seconds
from minipaged.bench.systems import Setup
from minipaged.bench.workloads import WORKLOADS, Job
from minipaged.cli import app
from minipaged.cli.console import printable
from minipaged.models.base import ModelShape
from minipaged_kernels.cpu.ceilings import Ceilings
from support.harness import generate, greedy, harsh_llm, run_python
from support.servers import server_process


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)


@pytest.mark.parametrize("command", [[], ["generate"], ["serve"], ["plan"], ["bench"], ["lessons"]])
def test_help_imports_nothing_heavy(command):
    run = run_python("-X", "importtime", "-m", "minipaged", *command, "--help")
    assert run.returncode == 0 and "Usage" in run.stdout
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numba", "numpy"}


def test_generate(tiny_folder):
    llm = harsh_llm(tiny_folder)
    a, b = (prompt + generate(llm, prompt, greedy(9)).text for prompt in "ab")
    flags = ["-m", tiny_folder, "--max-tokens", 9, "--block-size", 3]
    assert invoke("generate", "a", *flags).stdout == f"{a}\n"
    assert invoke("generate", "a", "b", *flags).stdout == f"{a}\n\n{b}\n"
    sampled = [invoke("generate", "a", "--seed", 1, *flags).stdout for _ in range(2)]
    assert sampled[0] == sampled[1] != f"{a}\n"


def test_chat_keeps_its_history_through_an_error(tiny_folder):
    llm = harsh_llm(tiny_folder)
    history = [{"role": "user", "content": "one"}]
    first = llm.chat(history, greedy(5))[0].outputs[0].text
    history += [{"role": "assistant", "content": first}, {"role": "user", "content": "two"}]
    second = llm.chat(history, greedy(5))[0].outputs[0].text
    lines = ["one", "", "x" * 3000, "two", "/clear", "one"]
    result = invoke("chat", "-m", tiny_folder, "--max-tokens", 5, stdin="\n".join(lines))
    assert result.stdout == f"{first}\n{second}\n{first}\n"
    assert "max_model_len allows 2048" in result.stderr


def test_verify_passes(tiny_folder):
    result = invoke("verify", tiny_folder)
    assert result.exit_code == 0
    assert "4 of 4 answers equal" in result.stdout


def test_verify_shows_the_first_difference_and_fails(tiny_folder, monkeypatch):
    other = parity.load_reference(tiny_folder)
    other.model.layers[1].mlp.down_proj.weight.data *= -1
    monkeypatch.setattr(parity, "load_reference", lambda *_, **__: other)
    llm = harsh_llm(tiny_folder)
    ours = generate(llm, "hi", greedy(1)).token_ids[0]
    (logits,) = parity.reference_greedy(other, llm.get_tokenizer().encode("hi"), 1).logits
    result = invoke("verify", tiny_folder, "--prompt", "hi")
    assert result.exit_code == 1
    assert "new token 1 is" in result.stdout and f"(id {ours}) here" in result.stdout
    assert f"logit gap {logits.max() - logits[ours]:.2e}" in result.stdout


def test_only_a_measured_tie_is_excused():
    reference = parity.Greedy([0], torch.tensor([[1, 1 - 5e-5, 1 - 5e-4]]))
    assert parity.first_difference([0], reference) is None
    assert parity.first_difference([1], reference).is_tie
    assert not parity.first_difference([2], reference).is_tie
    assert not parity.first_difference([0, 0], reference).is_tie


def test_demo_on_an_ascii_console(tiny_folder):
    run = run_python("-m", "minipaged", "demo", "-m", tiny_folder, PYTHONIOENCODING="ascii")
    assert run.returncode == 0, run.stderr
    assert run.stdout.isascii() and "\\ufffd" in run.stdout
    assert "tokens/s" in run.stdout and "Memory:" in run.stdout
    assert "4 of 4 answers equal" in run.stdout


def test_control_characters_do_not_reach_a_terminal(monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert printable("a\x1b[2J\tb\r\n") == "a\\x1b[2J\tb\n"


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["generate", "hi", "--temperature", "-1"], "temperature"),
        (["generate", "hi", "--num-blocks", 10**13], "does not fit"),
        (["bench", "--workload", "huge"], "--workload must be 'mixed' or"),
        (["bench", "--json", "no/such/folder/out.json"], "out.json"),
    ],
)
def test_an_error_is_one_line(tiny_folder, arguments, problem):
    run = run_python("-m", "minipaged", *arguments, "-m", tiny_folder)
    assert (run.returncode, run.stdout) == (2, "")
    assert problem in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


@pytest.mark.slow
def test_bench_against_every_peer(tiny_folder, tmp_path):
    path = tmp_path / "results.json"
    result = invoke(
        "bench", "-m", tiny_folder, "--workload", "shared-prefix", "--against", "--json", path
    )
    rows = json.loads(path.read_text())["workloads"]["shared-prefix"]
    assert [row["system"] for row in rows] == ["minipaged", "hf", "hf-padded", "hf-continuous"]
    for row in rows:
        assert row["system"] in result.stdout
        assert row["equal_to_hf"] == row["requests"] == 32
        assert row["tokens_per_second"] == row["output_tokens"] / row["seconds"][0]


def test_lessons_are_copied_out_and_edits_are_kept(tmp_path):
    folder = tmp_path / "new" / "course"
    invoke("lessons", folder)
    assert len(list(folder.glob("*.ipynb"))) == 13 and not (folder / "solutions").exists()
    edited = folder / "03_block_tables.ipynb"
    edited.write_text("mine")
    assert invoke("lessons", folder, "--solutions").stdout.count("kept yours") == 1
    assert edited.read_text() == "mine" and len(list(folder.glob("solutions/*.py"))) == 8


def test_the_limit_is_set_by_memory_for_one_request_and_by_arithmetic_for_many():
    shape, ceilings = ModelShape(1, 1, 1, 1, 1, 1), Ceilings(2e9, 1e8)
    one = least_seconds([Job([1] * 5, 11)], shape, 10**9, 2, ceilings)
    assert one == pytest.approx(5 * 1 + 10 * 20)
    many = least_seconds([Job([1, 1, 1, 1, n], 11) for n in range(50)], shape, 10**9, 2, ceilings)
    assert many == pytest.approx(4 + 50 + 10 * 50)


@pytest.mark.slow
def test_bench_with_a_server_as_a_peer_and_its_plot(tiny_folder, tmp_path):
    path, sizes = tmp_path / "results.json", ["--workload", "mixed", "--requests", 3]
    with server_process(tiny_folder) as server:
        peers = ["--peer", f"served={server.url}", "--peer", "hf", "--peer", "top-p"]
        result = invoke("bench", "-m", tiny_folder, *sizes, *peers, "--json", path)
    rows = json.loads(path.read_text())["workloads"]["mixed"]
    equal = {row["system"]: row["equal_to_hf"] for row in rows}
    assert equal == {"minipaged": 3, "served": 3, "hf": 3, "top-p": None}
    assert "the limit is" in result.stdout
    assert run_python("-m", "minipaged.bench.plot", tmp_path / "plot.png", path).returncode == 0


@pytest.mark.slow
def test_the_chatting_benchmark_at_toy_size(tiny_folder):
    run = run_python("-m", "minipaged.bench.chatting", tiny_folder, "--thinking", 0)
    assert "Between tokens" in run.stdout and "times the checkpoint" in run.stdout, run.stderr


@pytest.mark.slow
def test_the_kernel_benchmark_at_toy_size():
    run = run_python("-m", "minipaged.bench.cpu_kernels", "--layers", 1, "--repeats", 1)
    assert run.returncode == 0 and run.stdout.count("%") == len(CASES), run.stderr


def test_the_overhead_benchmark_at_toy_size(tiny_folder, capsys):
    overhead.main(str(tiny_folder), sequences=3, length=5, steps=2)
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[2:]]
    assert [case for case, _, _ in rows] == list(overhead.CASES)
    assert all(float(median) > 0 for _, median, _ in rows)


def test_bench_counts_the_tokens_that_come_back(tiny_folder):
    with pytest.raises(ValueError, match="returned 10 of 50 tokens"):
        measure.run_once(
            "minipaged", Setup(tiny_folder, {"max_model_len": 20}), [Job([1] * 10, 50)]
        )


def test_workloads_are_seeded_and_within_their_caps():
    mixed = WORKLOADS["mixed"].jobs(1000, seed=0)
    assert mixed == WORKLOADS["mixed"].jobs(1000, seed=0) != WORKLOADS["mixed"].jobs(1000, seed=1)
    assert all(4 <= len(prompt) <= 256 and 4 <= length <= 256 for prompt, length in mixed)
    shared = WORKLOADS["shared-prefix"].jobs(1000, seed=0)
    assert len({tuple(job.prompt[:512]) for job in shared}) == 1
    assert len({tuple(job.prompt) for job in shared}) == 32


@pytest.mark.parametrize("peer", ["hf-padded", "hf-continuous"])
def test_a_slow_peer_can_be_cut_short(tiny_folder, peer):
    jobs = [Job([1] * 10, 2000)] * 40
    run = measure.run_once(peer, Setup(tiny_folder, {"device": "cpu"}, time_limit=1), jobs)
    assert 0 < run.output_tokens < 40 * 2000
