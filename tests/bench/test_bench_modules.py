"""Each `python -m minipaged.bench.NAME` of the docs, at a tiny size. No speed is asserted."""

import functools
import io
import json
import re
import runpy
import sys
from contextlib import contextmanager

import pytest
import torch
import typer
from matplotlib.figure import Figure
from safetensors.torch import load_file
from typer.testing import CliRunner

from minipaged import LLM
from minipaged.bench import (
    chatting,
    constrained,
    cpu_kernels,
    gguf_accuracy,
    gpu,
    memory,
    overhead,
    plot,
    replicas,
    shapes,
    speculation_cost,
    startup,
    tool_use,
)
from minipaged.bench.workloads import WORKLOADS, Workload, fixed
from minipaged.parity import load_reference, reference_greedy
from minipaged.text.tool_formats import FORMATS
from support.benchmarks import measure_in_this_process, shorten_the_ceilings
from support.gguf_files import blocky_model, from_model
from support.harness import ROOT, greedy, python_environment
from support.replies import Script
from support.servers import gated_server
from support.tiny import tiny_model

ARGUMENTS = {
    "chatting": ["model", "--users", "--thinking"],
    "constrained": ["--model", "--repeats", "--quantization"],
    "cpu_kernels": ["--layers", "--repeats"],
    "gguf_accuracy": ["file", "url", "--max-tokens"],
    "gpu": ["--toy", "--peer-seconds", "--json"],
    "memory": ["model", "--tokens"],
    "overhead": ["--tokenizer", "--sequences", "--length", "--steps"],
    "plot": ["picture", "results"],
    "replicas": ["model", "--repeats", "--requests"],
    "shapes": ["name", "folder"],
    "speculation_cost": ["--model", "--repeats", "--quantization"],
    "startup": ["--model", "--repeats"],
    "tool_use": ["model"],
}
NUMBER = r"(\d[\d,]*(?:\.\d+)?)"


def as_app(main):
    """What `typer.run` makes of it."""
    app = typer.Typer(add_completion=False)
    app.command()(main)
    return app


def run(module, *arguments):
    arguments = list(map(str, arguments))
    result = CliRunner().invoke(as_app(module.main), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def figures(text, line):
    """The numbers at each # of `line`, which the text must hold once. Spacing does not count."""
    pattern = NUMBER.join(map(re.escape, line.split("#")))
    (found,) = re.finditer(pattern, " ".join(text.split()))
    return [float(number.replace(",", "")) for number in found.groups()]


def test_the_docs_name_no_other_benchmark():
    pages = [ROOT / "Makefile", ROOT / "README.md", ROOT / "kernels" / "README.md"]
    pages += ROOT.glob("docs/*.md")
    text = "".join(page.read_text("utf-8") for page in pages)
    named = set(re.findall(r"-m minipaged\.bench\.(\w+)", text))
    assert named and named <= set(ARGUMENTS)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_module_is_a_command_that_keeps_its_arguments(name, monkeypatch):
    started = []
    monkeypatch.setattr(typer, "run", started.append)
    runpy.run_module(f"minipaged.bench.{name}", run_name="__main__")
    (main,) = started
    assert main.__code__ == sys.modules[f"minipaged.bench.{name}"].main.__code__
    parameters = typer.main.get_command(as_app(main)).params
    assert [parameter.opts[0] for parameter in parameters] == ARGUMENTS[name]


@pytest.mark.parametrize("name", startup.PROGRAMS)
def test_each_program_of_startup_runs(name, tiny_folder):
    exec(startup.PROGRAMS[name], {"model": str(tiny_folder)})


@pytest.mark.slow
def test_startup_times_fresh_processes(tiny_folder, monkeypatch):
    programs = {"busy": "while time.process_time() < 0.2: pass", "idle": "time.sleep(0.3)"}
    monkeypatch.setattr(startup, "PROGRAMS", programs)
    monkeypatch.setattr(startup, "time_server", functools.cache(startup.time_server))
    monkeypatch.setenv("PYTHONPATH", python_environment()["PYTHONPATH"])
    text = run(startup, "--model", tiny_folder, "--repeats", 1)
    assert min(figures(text, "minipaged serve # #")) > 0
    assert figures(text, "busy # #")[0] >= 0.2 and figures(text, "idle # #")[1] >= 0.29
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        startup.time_program("1 / 0", "")


def test_shapes_makes_a_model_that_chatting_runs(tmp_path, monkeypatch):
    small = shapes.decoder("qwen2", 1, 32, 64, 2, 1, vocab_size=100)
    monkeypatch.setitem(shapes.SHAPES, "small", small)
    run(shapes, "small", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
    assert weights["model.layers.0.mlp.up_proj.weight"].shape == (64, 32)
    with pytest.raises(ValueError, match="is not empty"):
        run(shapes, "small", tmp_path)

    text = run(chatting, tmp_path, "--users", 2, "--thinking", 0)
    assert len(figures(text, "Loaded # GB in # s.")) == 2
    for wait in ("First token", "Between tokens"):
        median, worst = figures(text, f"{wait}: median # ms, 99th percentile # ms.")
        assert median <= worst
    line = "Peak memory: # GB, which is # GB of pool and # times the checkpoint."
    peak, pool, times = figures(text, line)
    checkpoint = sum(tensor.nbytes for tensor in weights.values()) / 1e9
    assert peak > 0 and pool + times * checkpoint == pytest.approx(peak, rel=0.1)


def test_the_documented_shapes_have_their_sizes():
    from transformers import AutoConfig

    from minipaged.models.bridge.support import count_parameters

    billions = {
        name: round(count_parameters(AutoConfig.for_model(**settings)) / 1e9, 1)
        for name, settings in shapes.SHAPES.items()
    }
    assert billions == {
        "Qwen3-0.6B": 0.6,
        "Qwen2.5-1.5B": 1.5,
        "Llama-3-8B": 8,
        "Gemma-3-1B": 1,
        "Qwen3-30B-A3B-layer": 1.2,
        "Qwen3.5-0.8B": 0.8,
        "LFM2-8B-A1B-third": 2.5,
        "Gemma-4-E4B-attention": 0,
    }


def test_constrained(tiny_folder):
    text = run(constrained, "--model", tiny_folder, "--repeats", 2)
    (tokens,) = figures(text, "32 requests, # output tokens; medians of 2 rounds:")
    assert 32 < tokens <= 32 * 96
    for case in ("no constraint", "one schema for all", "a new schema for each"):
        speed, median, least, most = figures(text, f"{case} # tokens/s #% (#% to #%)")
        assert speed > 0 and least <= median <= most
    assert figures(text, "no constraint # tokens/s #% (#% to #%)")[1:] == [100] * 3


def test_cpu_kernels(monkeypatch):
    shorten_the_ceilings(monkeypatch)
    text = run(cpu_kernels, "--layers", 1, "--repeats", 1)
    assert len(figures(text, "Ceilings: # GFLOP/s and # GB/s.")) == 2
    assert text.splitlines()[1].split()[:4] == ["Reference", "Tuned", "bfloat16", "int8"]
    rows = {case: figures(text, f"{case} # # # # #%") for case in cpu_kernels.CASES}
    assert len(rows) == 8 and all(rows["matmul, 512 rows"][:4])


@pytest.mark.triton
def test_gpu(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the toy run needs Triton's interpreter")
    measure_in_this_process(monkeypatch)
    text = run(gpu, "--toy", "--peer-seconds", 600, "--json", tmp_path / "gpu.json")
    assert "say nothing about speed" in text and "Attention in the shape of toy" in text
    line = "Drawing 3 tokens: greedy # ms, temperature # ms, top-k and top-p # ms, top-p alone # ms"
    assert len(figures(text, line)) == 4
    report = json.loads((tmp_path / "gpu.json").read_text())["models"]["toy"]
    cases = [(each["sequences"], each["queries"], each["context"]) for each in report["attention"]]
    assert cases == gpu.TOY.attention_cases
    asked = sum(job.output_length for job in gpu.TOY.workload.jobs(100, seed=0))
    tokens = {row["system"]: row["output_tokens"] for row in report["throughput"]}
    assert tokens == {"minipaged": asked, "hf-padded": asked, "hf-continuous": asked}


def test_overhead(tiny_folder):
    text = run(overhead, "--tokenizer", tiny_folder, "--sequences", 3, "--length", 5, "--steps", 2)
    assert "a step of 3 sequences, after prompts of 5 tokens" in text
    rows = [line.rsplit(maxsplit=2) for line in text.splitlines()[2:]]
    assert [case for case, _, _ in rows] == list(overhead.CASES)
    assert all(float(median) > 0 for _, median, _ in rows)


def test_plot_has_a_panel_for_each_format_and_workload(tmp_path, monkeypatch):
    def results(name, options, **workloads):
        rows = {
            workload: [{"system": s, "tokens_per_second": speed} for s, speed in speeds.items()]
            for workload, speeds in workloads.items()
        }
        (tmp_path / name).write_text(json.dumps({"options": options, "workloads": rows}))
        return tmp_path / name

    files = [
        results("a.json", {}, mixed={"minipaged": 30, "hf": 10}),
        results("b.json", {}, long={"minipaged": 7, "top-p": 6}),
        results("c.json", {"quantization": "int8"}, mixed={"minipaged": 50, "exact": 30}),
    ]
    figure = Figure(layout="constrained")
    monkeypatch.setattr(plot, "Figure", lambda **_: figure)
    run(plot, tmp_path / "plot.png", *files)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    bars = [[bar.get_width() for bar in axes.patches] for axes in figure.axes]
    assert bars == [[30, 10], [7], [50], []]
    assert [axes.get_title("left") for axes in figure.axes[:2]] == ["mixed", "long"]
    assert [axes.get_ylabel() for axes in figure.axes[::2]] == ["float32", "int8"]


@pytest.mark.router
def test_replicas(tiny_folder, monkeypatch):
    @contextmanager
    def replica_in_this_process(model, **environment):
        with gated_server(model) as server:
            server.gate.set()
            yield server

    monkeypatch.setattr(replicas, "replica", replica_in_this_process)
    text = run(replicas, tiny_folder, "--repeats", 1, "--requests", 4)
    line = "4 of 4 answered in # s; 0 refused with 429, 0 failed. Throughput: # tokens/s"
    speeds = [figures(text, f"{count}: {line}")[1] for count in ("1 replica", "2 replicas")]
    one, two, gain = figures(text, "Medians: # and # tokens/s, #x.")
    assert [one, two] == speeds and gain == pytest.approx(two / one, abs=0.02)


def test_speculation_cost(tiny_folder, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "mixed", Workload(4, fixed(300), fixed(40)))
    text = run(speculation_cost, "--model", tiny_folder, "--repeats", 2)
    assert "2 rounds" in text
    for case in ("mixed, greedy", "mixed, temperature 1", "one user, never right"):
        line = f"{case} #% (#% to #%), # of # draft tokens accepted"
        median, least, most, accepted, drafted = figures(text, line)
        assert 0 < least <= median <= most and accepted <= drafted


def test_tool_use_counts_right_calls_right_answers_and_needless_calls(tiny_folder, monkeypatch):
    def call(name, **arguments):
        return FORMATS["smollm2"].write([(name, arguments)])

    replies = {
        "What is the weather in Oslo?": call("get_weather", city="Oslo"),
        "Sleet, 2 C": "There is sleet.",
        "What is 317 times 29?": call("multiply", a=317, b=29),
        "9193": "It is 9,193.",
        "What time is it?": call("get_time"),
        "14:35": "It is noon.",
        "Is it raining in Kyoto?": call("get_weather", city="Osaka"),
        "Hello!": call("get_time"),
    }

    class ScriptedLLM(LLM):
        def chat(self, messages, params, **options):
            chats = messages if isinstance(messages[0], list) else [messages]
            texts = [replies.get(chat[-1]["content"], "No.") for chat in chats]
            scripts = [Script(text, self.get_tokenizer()) for text in texts]
            params = [greedy(params.max_tokens, logits_processors=[each]) for each in scripts]
            return super().chat(chats, params, **options)

    monkeypatch.setattr(tool_use, "LLM", ScriptedLLM)
    text = run(tool_use, tiny_folder)
    assert "Of 10 questions: 3 right calls, 2 right answers." in text
    assert "Of 4 messages that need no tool, 1 got a call." in text
    assert "'It is noon.'" in text


def test_memory(tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path)
    text = run(memory, tmp_path, "--tokens", 600)
    # At 192 bytes a token in each layer: all 600 tokens in one, and a window of 11 in the other.
    # The peak is at the first chunk, with 34 blocks of prompt, and 32 for the window's 512 tokens.
    held, ratio = figures(text, "600 tokens held up to # MB, # times")
    assert (held, ratio) == (0.2, round((34 + 32) * 16 / (600 + 11), 2))


def test_gguf_accuracy(tmp_path, monkeypatch):
    """The peer is Transformers on the exact values, so only we are at any distance from them."""
    file = from_model(blocky_model("llama")).quantize("Q4_0")
    file.metadata["tokenizer.chat_template"] = "{{ messages[0].content[:20] }}"
    path = file.write(tmp_path / "model.gguf")
    peer = load_reference(path)

    def serve(request, timeout):
        body = json.loads(request.data)
        answer = reference_greedy(peer, body["prompt"], body["n_predict"])
        positions = []
        for token, logits in zip(answer.token_ids, answer.logits, strict=True):
            best = zip(*map(torch.Tensor.tolist, logits.log_softmax(0).topk(100)), strict=True)
            positions.append(
                {"id": token, "top_logprobs": [{"id": i, "logprob": x} for x, i in best]}
            )
        return io.StringIO(json.dumps({"completion_probabilities": positions}))

    monkeypatch.setattr(gguf_accuracy, "open_url", serve)
    text = run(gguf_accuracy, path, "http://127.0.0.1:1", "--max-tokens", 3)
    positions, ours, theirs = figures(text, "over # positions: minipaged # llama.cpp #")
    assert 8 < positions <= 24 and theirs == 0 < ours < 0.1
