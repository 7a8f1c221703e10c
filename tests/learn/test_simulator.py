"""The simulator, and `minipaged plan`."""

import random
import re
import statistics

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

from minipaged.bench.shapes import SHAPES
from minipaged.cli import app
from minipaged.cli.plan import parse_size
from minipaged.learn.reserving import BuddyAllocator
from minipaged.learn.simulator import SYSTEMS, Arrival, CostModel, draw_arrivals, simulate
from support.harness import CHEAPER_FORMATS, harsh_llm
from support.tiny import tiny_model


def test_buddies_never_overlap_and_rejoin():
    allocator, rng, held = BuddyAllocator(1300), random.Random(0), []
    whole = set(allocator.free_pieces)
    for _ in range(500):
        wanted = rng.randint(1, 300)
        if piece := allocator.allocate(wanted):
            assert wanted <= piece[0] < 2 * wanted
            held.append(piece)
        else:
            allocator.free(held.pop(rng.randrange(len(held))))
        pieces = [*held, *allocator.free_pieces]
        assert sorted(s for n, at in pieces for s in range(at, at + n)) == [*range(1300)]
    for piece in held:
        allocator.free(piece)
    assert allocator.free_pieces == whole


def test_arrivals_have_the_papers_means():
    times, prompts, answers = zip(*draw_arrivals("ShareGPT", 2000, rate=4), strict=True)
    assert (round(statistics.fmean(prompts)), round(statistics.fmean(answers))) == (161, 338)
    assert times[-1] == pytest.approx(500, rel=0.1)


def test_the_papers_order_under_overload():
    results = [simulate(draw_arrivals("ShareGPT", 400, rate=8), system) for system in SYSTEMS]
    shares = [result.memory["tokens"] for result in results]
    assert shares == sorted(shares) and shares[-1] >= 96
    assert results[0].batch == pytest.approx(7, abs=0.05)  # 15,700 slots hold seven contexts
    assert results[2].memory["internal"] == pytest.approx(0)
    assert [result.preemptions > 0 for result in results] == [False, False, False, True]
    assert all(str(result).startswith("Simulated") for result in results)


def test_a_lone_request_takes_what_the_cost_model_says():
    cost = CostModel(1e9, 1e6, 1e9, 1e12, share_of_peak=0.5)
    result = simulate([Arrival(5, prompt=10, answer=2)], cost=cost)
    seconds = ((2 + 0.010 + 0.020) + (2 + 0.011 + 0.002)) / 0.5
    assert result.seconds_per_token == pytest.approx(seconds / 2)
    assert "nobody waited" in str(result)


def test_swapping_tiny_blocks_costs_time():
    arrivals = draw_arrivals("ShareGPT", 120, rate=8)
    recompute, swap = (simulate(arrivals, block_size=1, swap=mode) for mode in (False, True))
    assert swap.preemptions and swap.requests_per_second < recompute.requests_per_second


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)
    rows = [re.split(r"\s*│\s*", line)[2:4] for line in result.stdout.splitlines() if "│" in line]
    return rows, result.stdout


def test_a_plan_for_llama_2_7b_from_its_config_alone(tmp_path):
    AutoConfig.for_model("llama", max_position_embeddings=4096, dtype="float16").save_pretrained(
        tmp_path
    )
    rows, _ = plan(tmp_path, "--memory", "24GB")
    assert [gpu for gpu, _ in rows] == ["13.48 GB", "524,288", "20,071", "4", "39"]
    assert [cpu for _, cpu in rows] == ["13.48 GB", "1,048,576", "10,035", "2", "19"]
    rows, text = plan(tmp_path, "--memory", "8GiB")
    assert rows[-1] == ["0", "0"] and "do not fit" in text
    with pytest.raises(ValueError, match="more than the context"):
        plan(tmp_path, "--memory", "24GB", "--output-tokens", 5000)


def test_a_plan_in_cheaper_formats(tmp_path):
    AutoConfig.for_model("llama", max_position_embeddings=4096, dtype="float16").save_pretrained(
        tmp_path
    )
    rows, _ = plan(tmp_path, "--memory", "24GB", "--kv-cache-dtype", "float16")
    assert [cpu for _, cpu in rows] == ["13.48 GB", "524,288", "20,071", "4", "39"]
    rows, text = plan(tmp_path, "--memory", "24GB", "--quantization", "int8")
    assert [cpu for cpu, _ in rows] == ["7.16 GB", "524,288", "32,120", "7", "62"]
    assert "GPU" not in text


@pytest.mark.parametrize("formats", [{}, *CHEAPER_FORMATS], ids=str)
def test_a_plan_agrees_with_the_engine(tmp_path, formats):
    model = tiny_model("qwen3")
    model.save_pretrained(tmp_path)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in formats.items()]
    rows, _ = plan(tmp_path, "--memory", "1GB", *flags)
    runner = harsh_llm(model, **formats).engine.runner
    per_token = sum(array[0].nbytes for cache in runner.caches for array in cache) // 16
    assert per_token == runner.bytes_per_block // 16 == 384 * (1 if formats else 2)
    assert [cell for cell in rows[1] if cell][-1] == f"{per_token:,}"


def test_sizes():
    assert [parse_size(s) for s in ("24GB", "1.5 GiB", "512m")] == [24e9, 1.5 * 2**30, 512e6]
    for text in ("24", "-1GB", "0GB", "lots", "1e999GB"):
        with pytest.raises(ValueError, match="such as 24GB"):
            parse_size(text)


def test_a_plan_counts_windows_and_states_for_each_user(tmp_path):
    AutoConfig.for_model(**SHAPES["Qwen3.5-0.8B"], dtype="bfloat16").save_pretrained(tmp_path)
    rows, text = plan(tmp_path, "--memory", "4GB")
    # Two states of 52 blocks, and 512 or 32 blocks of K/V, at 393,216 bytes a block.
    assert [cpu for _, cpu in rows] == ["1.50 GB", "24,576", "40,894,464", "10", "46"]
    assert "Windows and states" in text and "Tokens that fit" not in text


def test_a_plan_refuses_a_model_that_cannot_run(tmp_path):
    AutoConfig.for_model("qwen3_next").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'qwen3_next' is not supported"):
        plan(tmp_path, "--memory", "4GB")
