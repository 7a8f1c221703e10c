"""Start-up on GPUs that are missing, old, broken or short of memory. The GPU is pretended."""

import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from minipaged.bench.shapes import SHAPES
from minipaged.config import EngineConfig
from minipaged.learn import environment
from minipaged.loading.pretrained import Pretrained
from minipaged.models.base import ModelShape
from minipaged.runner import devices, sizing, startup
from minipaged.runner.devices import FallbackWarning, choose_backend, choose_dtype
from minipaged.runner.placement import place_layers
from minipaged_kernels.reference import QUERIES_AT_ONCE, ReferenceBackend
from support.harness import ROOT, assert_matches_hf, harsh_llm, run_python
from support.tiny import random_ids, tiny_model

CUDA = torch.device("cuda")
SHAPE = ModelShape(1, 4, 2, 16, 64, 100)
BFLOAT16_CHECKPOINT = SimpleNamespace(dtype=torch.bfloat16, model_type="llama")
GB = 2**30


@pytest.fixture
def pretend(monkeypatch):
    def set_answers(**answers):
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    set_answers(
        get_device_capability=(9, 0),
        get_device_properties=SimpleNamespace(multi_processor_count=132),
        reset_peak_memory_stats=None,
        memory_allocated=2 * GB,
        max_memory_allocated=3 * GB,
        mem_get_info=(17 * GB, 20 * GB),
    )
    return set_answers


def test_a_gpu_computes_in_the_checkpoints_dtype(pretend):
    assert choose_dtype(EngineConfig(), CUDA, BFLOAT16_CHECKPOINT) == torch.bfloat16
    assert choose_dtype(EngineConfig(), devices.CPU, BFLOAT16_CHECKPOINT) == torch.float32


@pytest.mark.triton
def test_a_t4_gets_float16_and_triton_behind_the_self_check(pretend, monkeypatch):
    checked = []
    monkeypatch.setattr(devices, "check_kernels", lambda backend, *_: checked.append(backend))
    pretend(get_device_capability=(7, 5))
    with pytest.warns(FallbackWarning, match="no native bfloat16"):
        assert choose_dtype(EngineConfig(), CUDA, BFLOAT16_CHECKPOINT) == torch.float16
    backend = choose_backend(EngineConfig(), CUDA, torch.float16, SHAPE)
    assert (backend.name, backend.tensor_cores, checked) == ("triton", False, [backend])


@pytest.mark.triton
def test_triton_records_cuda_graphs_that_share_one_pool(pretend, monkeypatch):
    from minipaged_kernels.gpu.backend import TritonBackend

    events = []

    @contextmanager
    def capture(graph, pool, stream):
        events.append(f"capture into {pool} on {stream}")
        yield
        events.append("end")

    graph = SimpleNamespace(replay=lambda: events.append("replay"))
    pretend(Stream="side", stream=nullcontext(), synchronize=None, CUDAGraph=graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", iter(["pool", "another"]).__next__)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    graphs = TritonBackend(CUDA, torch.float16).graphs(longest_chunk=1)
    replays = [graphs.record(lambda: events.append("pass") or len(events)) for _ in range(2)]
    assert events == ["pass", "capture into pool on side", "pass", "end"] * 2
    assert [replay() for replay in replays] == [3, 7]  # what each captured pass returned
    assert events[8:] == ["replay"] * 2
    assert TritonBackend(devices.CPU, torch.float32).graphs(longest_chunk=1) is None


def test_a_card_older_than_a_t4_gets_the_reference(pretend):
    pretend(get_device_capability=(7, 0))
    with pytest.warns(FallbackWarning, match="compute capability 7.5"):
        assert choose_backend(EngineConfig(), CUDA, torch.float16, SHAPE).name == "reference"


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text"])
def test_gemma_gets_float32_on_a_card_without_bfloat16(pretend, model_type):
    gemma = SimpleNamespace(dtype=torch.bfloat16, model_type=model_type)
    assert choose_dtype(EngineConfig(), CUDA, gemma) == torch.bfloat16
    pretend(get_device_capability=(7, 5))
    with pytest.warns(FallbackWarning, match="float16 overflows"):
        assert choose_dtype(EngineConfig(), CUDA, gemma) == torch.float32


@pytest.mark.triton
def test_lesson_4_takes_a_t4_only_if_it_passes_the_self_check(pretend, monkeypatch, capsys):
    pretend(is_available=True, get_device_capability=(7, 5))
    monkeypatch.setattr(environment, "use_interpreter", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so the real check fails on any machine
    assert environment.triton_device() == "cpu"
    assert "Triton does not work on this GPU" in capsys.readouterr().out
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=0))
    assert environment.triton_device() == "cuda"


@pytest.mark.exhaustive
def test_the_gpu_tests_are_collected_with_pytest_alone():
    names = re.search(r"GPU_TESTS := (.*)", (ROOT / "Makefile").read_text())[1].split()
    script = f"""
import sys, pytest
extras = "hypothesis fastapi uvicorn openai jupytext matplotlib nbclient playwright llguidance"
sys.modules.update(dict.fromkeys(extras.split()))
sys.exit(pytest.main(["--collect-only", "-q", "-m", "gpu", *{names}]))
"""
    run = run_python("-c", script, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    assert run.returncode == 0 and "test_gpu.py::" in run.stdout, run.stdout


def test_the_benchmarks_configs_name_their_architectures():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    for settings in SHAPES.values():
        assert settings["architectures"] == [CLASSES[settings["model_type"]]]


@pytest.mark.triton
def test_a_failed_self_check_falls_back_with_its_cause(pretend, monkeypatch):
    def fail(*_):
        raise ArithmeticError("attention is wrong")

    monkeypatch.setattr(devices, "check_kernels", fail)
    with pytest.warns(FallbackWarning, match="attention is wrong"):
        assert choose_backend(EngineConfig(), CUDA, torch.float16, SHAPE).name == "reference"
    with pytest.raises(FallbackWarning):  # which, in the tests, is a failure
        choose_backend(EngineConfig(), CUDA, torch.float16, SHAPE)


def test_a_gpu_without_triton_uses_the_reference(pretend, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "minipaged_kernels.gpu.backend", raising=False)
    with pytest.warns(FallbackWarning, match="triton"):
        assert choose_backend(EngineConfig(), CUDA, torch.float16, SHAPE).name == "reference"


def placement_of(model):
    return place_layers(model.shape, torch.float32, 16, max_model_len=64, token_budget=100)


def test_the_largest_step_of_a_model_with_states():
    model = harsh_llm(tiny_model("lfm2"), attention_backend="reference").engine.runner.model
    batches, forward = [], model.forward
    model.forward = lambda batch, caches: batches.append(batch) or forward(batch, caches)
    sizing.run_largest_step(model, placement_of(model), EngineConfig(max_num_seqs=5), 100, 64)
    assert batches[0].for_layer(0).context_lens.tolist() == [64, 20, 20, 20, 20]


def test_the_pool_gets_what_the_weights_and_the_largest_step_leave(pretend):
    model = harsh_llm(tiny_model("llama"), attention_backend="reference").engine.runner.model
    batches, forward = [], model.forward
    model.forward = lambda batch, caches: batches.append(batch) or forward(batch, caches)

    def budget(share):
        config = EngineConfig(gpu_memory_utilization=share, max_num_seqs=5)
        return sizing.gpu_budget(
            config, model, placement_of(model), 2 * GB, token_budget=100, max_model_len=64
        )

    reserve = 1 * GB + sizing.GPU_MARGIN
    assert budget(0.5) == (10 * GB - 2 * GB - reserve, 17 * GB - reserve)
    assert len(batches[0].token_ids) >= 100
    assert batches[0].context_lens.tolist() == [64, 20, 20, 20, 20]  # one is at full context
    assert budget(1)[0] == 17 * GB - reserve  # another program holds the rest
    assert budget(0.1)[0] == 0


def test_the_references_memory_is_linear_in_the_prompt_and_is_probed(monkeypatch):
    model = tiny_model("llama", max_position_embeddings=1000)
    llm = harsh_llm(model, attention_backend="reference", num_blocks=64, max_num_batched_tokens=999)
    sizes, softmax = [], torch.Tensor.softmax
    monkeypatch.setattr(
        torch.Tensor, "softmax", lambda x, axis: sizes.append(x.shape[-2:]) or softmax(x, axis)
    )
    assert_matches_hf(llm, model, [random_ids(900)], 2)
    assert max(sizes) == (QUERIES_AT_ONCE, 900)
    ours = llm.engine.runner.model
    sizing.run_largest_step(ours, placement_of(ours), EngineConfig(), 999, max_model_len=1000)
    assert max(sizes) == (QUERIES_AT_ONCE, 1000)


def test_a_gpu_that_runs_out_of_memory_gives_one_message(pretend, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    pretrained = Pretrained.open(tiny_model("llama"), None, False)
    backend = ReferenceBackend(devices.CPU, torch.float32)
    monkeypatch.setattr(startup, "choose_backend", lambda *_: backend)
    config, gpu = EngineConfig(max_num_seqs=2, dtype="float32"), torch.device("cuda")
    assert startup.start_runner(config, pretrained, gpu, 8, 32).num_blocks == 4
    monkeypatch.setattr(backend, "attention", fail)
    with pytest.raises(ValueError, match="too little memory"):
        startup.start_runner(config, pretrained, gpu, 8, 32)


def test_graphs_that_cannot_be_recorded_leave_an_eager_engine(monkeypatch):
    def fail(forward):
        raise RuntimeError("capture was invalidated")

    model = tiny_model("llama")
    monkeypatch.setattr("minipaged_kernels.cpu.backend.record", fail)
    with pytest.warns(FallbackWarning, match="capture was invalidated"):
        llm = harsh_llm(model)
    assert_matches_hf(llm, model, [[1, 2, 3]], 6)
