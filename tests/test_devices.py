"""Start-up on GPUs that are missing, old, broken or short of memory. The GPU is pretended."""

import sys
from types import SimpleNamespace

import pytest
import torch

from harness import assert_matches_hf, harsh_llm, run_python
from minipaged.config import EngineConfig
from minipaged.models.base import ModelShape
from minipaged.models.loading import Pretrained
from minipaged.runner import devices, sizing, startup
from minipaged.runner.devices import FallbackWarning, choose_backend, choose_dtype
from minipaged_kernels.reference import ReferenceBackend
from tiny import tiny_model

CUDA = torch.device("cuda")
SHAPE = ModelShape(1, 4, 2, 16, 64, 100)
BFLOAT16_CHECKPOINT = SimpleNamespace(dtype=torch.bfloat16)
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


def test_a_t4_gets_float16_and_the_reference(pretend):
    pretend(get_device_capability=(7, 5))
    with pytest.warns(FallbackWarning, match="no native bfloat16"):
        assert choose_dtype(EngineConfig(), CUDA, BFLOAT16_CHECKPOINT) == torch.float16
    with pytest.warns(FallbackWarning, match="compute capability 8.0"):
        assert choose_backend(EngineConfig(), CUDA, torch.float16, SHAPE).name == "reference"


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


def test_without_triton_only_the_triton_back_end_is_missing(tiny_folder):
    script = f"""
import sys
sys.modules["triton"] = None
from minipaged import LLM
print(len(LLM({str(tiny_folder)!r}, device="cpu").generate("hi")[0].outputs[0].token_ids))
LLM({str(tiny_folder)!r}, attention_backend="triton")
"""
    run = run_python("-c", script)
    assert run.stdout == "16\n"
    assert "needs Triton, which is not installed" in run.stderr


def test_the_pool_gets_what_the_weights_and_the_largest_step_leave(pretend):
    model = harsh_llm(tiny_model("llama"), attention_backend="reference").engine.runner.model
    batches, forward = [], model.forward
    model.forward = lambda batch, caches: batches.append(batch) or forward(batch, caches)

    def budget(share):
        config = EngineConfig(gpu_memory_utilization=share, max_num_seqs=5)
        return sizing.gpu_budget(config, model, 2 * GB, token_budget=100, max_model_len=64)

    reserve = 1 * GB + sizing.GPU_MARGIN
    assert budget(0.5) == (10 * GB - 2 * GB - reserve, 17 * GB - reserve)
    assert (len(batches[0].token_ids), len(batches[0].context_lens)) == (100, 5)
    assert budget(1)[0] == 17 * GB - reserve  # another program holds the rest
    assert budget(0.1)[0] == 0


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
    monkeypatch.setattr("minipaged_kernels.cpu.record", fail)
    with pytest.warns(FallbackWarning, match="capture was invalidated"):
        llm = harsh_llm(model)
    assert_matches_hf(llm, model, [[1, 2, 3]], 6)
