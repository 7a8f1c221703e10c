"""`minipaged bench`, its workloads, its peers and its limit."""

import json

import pytest

from minipaged.bench import measure, plot
from minipaged.bench.limit import least_seconds
from minipaged.bench.systems import Setup
from minipaged.bench.workloads import WORKLOADS, Job
from minipaged.models.base import ModelShape
from minipaged_kernels.cpu.ceilings import Ceilings
from support.benchmarks import measure_in_this_process, shorten_the_ceilings
from support.commands import invoke
from support.servers import gated_server


@pytest.fixture
def bench(tiny_folder, tmp_path, monkeypatch):
    """Runs one workload. The result has the `rows` of its JSON."""

    def bench(workload, *flags):
        path = tmp_path / "results.json"
        result = invoke("bench", "-m", tiny_folder, "--workload", workload, *flags, "--json", path)
        result.rows = json.loads(path.read_text())["workloads"][workload]
        return result

    shorten_the_ceilings(monkeypatch)
    return bench


def test_against_every_peer(bench, monkeypatch):
    measure_in_this_process(monkeypatch)
    result = bench("shared-prefix", "--against")
    systems = [row["system"] for row in result.rows]
    assert systems == ["minipaged", "hf", "hf-padded", "hf-continuous"]
    for row in result.rows:
        assert row["system"] in result.stdout
        assert row["equal_to_hf"] == row["requests"] == 32
        assert row["tokens_per_second"] == row["output_tokens"] / row["seconds"][0]


@pytest.mark.slow
def test_a_system_runs_in_a_process_of_its_own(bench, monkeypatch):
    monkeypatch.setattr(measure, "SYSTEMS", {})  # only a fresh process still knows any
    (row,) = bench("single").rows
    assert (row["system"], row["output_tokens"]) == ("minipaged", 256)
    assert row["peak_memory_bytes"] > 0


def test_a_server_as_a_peer_and_the_plot(bench, tiny_folder, tmp_path, monkeypatch):
    measure_in_this_process(monkeypatch)
    with gated_server(tiny_folder) as server:
        server.gate.set()
        peers = ["--peer", f"served={server.url}", "--peer", "hf", "--peer", "top-p"]
        result = bench("mixed", "--requests", 3, *peers)
    equal = {row["system"]: row["equal_to_hf"] for row in result.rows}
    assert equal == {"minipaged": 3, "served": 3, "hf": 3, "top-p": None}
    assert "the limit is" in result.stdout
    plot.main(tmp_path / "plot.png", [tmp_path / "results.json"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_limit_is_set_by_memory_for_one_request_and_by_arithmetic_for_many():
    shape, ceilings = ModelShape(1, 1, 1, 1, 1, 1), Ceilings(2e9, 1e8)
    one = least_seconds([Job([1] * 5, 11)], shape, 10**9, 2, ceilings)
    assert one == pytest.approx(5 * 1 + 10 * 20)
    many = least_seconds([Job([1, 1, 1, 1, n], 11) for n in range(50)], shape, 10**9, 2, ceilings)
    assert many == pytest.approx(4 + 50 + 10 * 50)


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
