"""The memory that a model on Transformers' code takes, while it loads and afterwards."""

import sys
from types import FunctionType

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from minipaged.loading.footprint import loaded_bytes
from minipaged.loading.pretrained import Pretrained
from minipaged.models.bridge.support import count_parameters
from support.harness import harsh_llm, run_python
from support.tiny import tiny_model

# No panel is padded at these sizes, and each kind of weight is a large share of the whole.
WIDE = {"hidden_size": 512, "intermediate_size": 512, "moe_intermediate_size": 256}
WIDE |= {"num_attention_heads": 8, "head_dim": 64, "vocab_size": 4096}


def bytes_held(model):
    """In every array and tensor that its modules can reach. Views count once."""
    spans, seen, left = set(), set(), [model]
    while left:
        if id(each := left.pop()) in seen or type(each).__name__ == "Arena":
            continue
        seen.add(id(each))
        if isinstance(each, np.ndarray):
            spans.add((each.ctypes.data, each.nbytes))
        elif type(each) in (torch.Tensor, torch.nn.Parameter):
            spans.add((each.untyped_storage().data_ptr(), each.untyped_storage().nbytes()))
        elif isinstance(each, dict | list | tuple):
            left += each.values() if isinstance(each, dict) else each
        elif isinstance(each, FunctionType):
            left += [cell.cell_contents for cell in each.__closure__ or ()]
        elif isinstance(each, torch.nn.Module) or type(each).__module__.startswith("minipaged"):
            left += getattr(each, "__dict__", {}).values()
    total = end = 0
    for start, size in sorted(spans):
        total, end = total + max(0, start + size - max(start, end)), max(end, start + size)
    return total


def held_and_planned(folder, dtype="float32", **options):
    model = harsh_llm(folder, skip_tokenizer_init=True, dtype=dtype, **options).engine.runner.model
    pretrained, backend = Pretrained.open(folder, None, False), model.backend
    formats = getattr(torch, dtype), backend.widens_weights, backend.quantized
    planned = loaded_bytes(pretrained, count_parameters(pretrained.config), *formats)
    return bytes_held(model.hf), planned


@pytest.mark.parametrize(
    ("family", "changes", "options", "bytes_each"),
    [
        ("gemma3_text", {}, {}, 2),
        ("gemma3_text", {}, {"quantization": "int8"}, 34 / 32),
        ("qwen3_moe", {}, {}, 2),
        ("qwen3_moe", {}, {"quantization": "int8"}, 34 / 32),
        ("qwen3_moe", {}, {"attention_backend": "reference"}, 4),
        ("qwen3_moe", {}, {"attention_backend": "reference", "quantization": "int8"}, 34 / 32),
        ("qwen3_moe", {"hidden_act": "relu2"}, {}, 2),  # experts on Transformers' code
        ("qwen3_moe", {"hidden_act": "relu2"}, {"quantization": "int8"}, 1.52),
    ],
    ids=str,
)
def test_the_plan_is_what_is_held(tmp_path, family, changes, options, bytes_each):
    model = tiny_model(family, initializer_range=0.02, **WIDE | changes)
    model.bfloat16().save_pretrained(tmp_path)
    held, planned = held_and_planned(tmp_path, **options)
    assert held == pytest.approx(planned, rel=0.02)
    assert held == pytest.approx(bytes_each * model.num_parameters(), rel=0.03)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("targets", "more"),
    [
        (["q_proj", "o_proj"], 2 * 4 * 512 * 512),  # four matrices go from 2 bytes to 4
        (["lm_head"], 4 * 4096 * 512),  # the head is no longer the embedding
    ],
    ids=str,
)
def test_an_adapter_widens_only_what_it_changes(tmp_path, targets, more):
    base = tiny_model("gemma3_text", initializer_range=0.02, **WIDE).bfloat16()
    base.save_pretrained(tmp_path / "base")
    base.name_or_path, stored = str(tmp_path / "base"), 2 * base.num_parameters()
    adapted = get_peft_model(base, LoraConfig(target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    held, planned = held_and_planned(tmp_path / "adapter")
    assert held == pytest.approx(planned, rel=0.02)
    assert held == pytest.approx(stored + more, rel=0.02)


PEAK = """
import re, sys
from pathlib import Path
from minipaged import LLM

def load(folder):
    LLM(folder, device="cpu", skip_tokenizer_init=True, num_blocks=8, max_model_len=64)
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

runtime = load(sys.argv[1])
print(load(sys.argv[2]) - runtime)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_peaks_near_the_size_of_the_files(tmp_path):
    """One layer holds nearly all of it, so stacking its experts would double the peak."""
    tiny, large = tmp_path / "tiny", tmp_path / "large"
    tiny_model("qwen3_moe").bfloat16().save_pretrained(tiny)
    sizes = WIDE | {"num_hidden_layers": 1, "num_experts": 256, "moe_intermediate_size": 512}
    tiny_model("qwen3_moe", **sizes).bfloat16().save_pretrained(large)
    run = run_python("-c", PEAK, tiny, large)
    assert run.returncode == 0, run.stderr
    assert 0.5 < int(run.stdout) / (large / "model.safetensors").stat().st_size < 1.15
