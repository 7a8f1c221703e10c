"""Checkpoints as they come: sharded, pickled, incomplete, damaged, unsupported."""

import json
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch

from minipaged import LLM
from minipaged.loading import footprint
from minipaged.parity import load_reference
from support.checkpoints import assert_loads_as, edit_config, edit_weights
from support.harness import assert_matches_hf, generate, greedy, harsh_llm
from support.tiny import random_ids, tiny_model


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize("form", ["sharded", "bin", "legacy bin", "no prefix"])
def test_forms_of_checkpoint(family, form, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, max_shard_size="100KB" if form == "sharded" else "1GB")
    if form == "sharded":
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
    else:
        (tmp_path / "model.safetensors").unlink()
        tensors = model.state_dict()
        if form == "no prefix":
            tensors = {k.removeprefix(f"{model.base_model_prefix}."): v for k, v in tensors.items()}
        zipped = form != "legacy bin"
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_loads_as(tmp_path, model)


def test_a_stored_head_that_differs_wins_over_tying(folder):
    edit_config(folder, tie_word_embeddings=True)
    assert_loads_as(folder, load_reference(folder))


def test_a_config_from_before_transformers_5(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    old = {"rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config | old))
    (folder / "generation_config.json").unlink()
    assert_loads_as(folder, load_reference(folder))


def test_a_model_object_is_neither_changed_nor_kept(backend):
    model = tiny_model("gpt2")
    llm = harsh_llm(model, attention_backend=backend)
    assert all(map(torch.equal, model.parameters(), tiny_model("gpt2").parameters()))
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_matches_hf(llm, tiny_model("gpt2"), [random_ids(9)], 8)


def test_a_loaded_model_finds_its_tokenizer(tiny_folder):
    by_object = LLM(load_reference(tiny_folder), device="cpu")
    assert generate(by_object, "hi", greedy(9)) == generate(harsh_llm(tiny_folder), "hi", greedy(9))
    with pytest.raises(ValueError, match="pass tokenizer"):
        LLM(tiny_model("llama"))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported: it has state-space"),
        ({"model_type": "unheard_of"}, "model_type 'unheard_of', unknown"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"model_type": "gpt2", "num_attention_heads": 10, "num_key_value_heads": 10}, "n_embd"),
        ({"is_causal": False}, "is_causal"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 101}, r"gate_proj.weight' is \(100, 72\); the config says \(101"),
        ({"attention_bias": True}, "no tensor 'layers.0.self_attn.q_proj.bias'"),
        ({"hidden_size": "wide"}, "Cannot read the config .*hidden_size"),
    ],
    ids=str,
)
def test_what_cannot_be_computed_is_refused_by_name(folder, changes, problem):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=problem):
        LLM(folder)


@pytest.mark.parametrize(("kind", "limit"), [("dynamic", 2048), ("longrope", 64)])
def test_rope_that_changes_with_length_caps_the_context(folder, kind, limit):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 32.0}
    factors = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
    long = factors | {"original_max_position_embeddings": 64} if kind == "longrope" else {}
    edit_config(folder, rope_parameters=rope | long)
    assert LLM(folder).engine.validator.max_model_len == limit
    with pytest.raises(ValueError, match=f"at most {limit}: .*'{kind}' RoPE"):
        LLM(folder, max_model_len=limit + 1)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_missing_tensor_is_an_error(folder, name):
    edit_weights(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"no tensor '{name.removeprefix('model.')}'"):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "when_missing"),
    [
        ("config.json", "has no config.json"),
        ("model.safetensors", "neither model.safetensors nor"),
        ("tokenizer.json", "tokenizer"),
    ],
)
def test_a_damaged_or_missing_file_is_named(folder, name, when_missing):
    path = folder / name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=f"Cannot (read|load) .*{path.stem}"):
        LLM(folder)
    path.unlink()
    with pytest.raises(ValueError, match=when_missing):
        LLM(folder)


def test_weights_too_large_for_memory(folder, monkeypatch):
    size = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(footprint, "available_memory", lambda: 0.7 * size)
    with pytest.raises(ValueError, match="Choose a smaller model"):
        harsh_llm(folder)
    tiny_model("llama").bfloat16().save_pretrained(folder)
    harsh_llm(folder)  # the CPU path keeps 16 bits as they are; these two widen them
    for load in (
        lambda: harsh_llm(folder, attention_backend="reference"),
        lambda: load_reference(folder),
    ):
        with pytest.raises(ValueError, match="Choose a smaller model"):
            load()


def test_only_what_is_loaded_has_to_fit(folder, monkeypatch):
    size = (folder / "model.safetensors").stat().st_size
    edit_weights(folder, lambda tensors: tensors.update({"v_head.weight": torch.ones(size)}))
    monkeypatch.setattr(footprint, "available_memory", lambda: 2 * size)
    assert_loads_as(folder, tiny_model("llama"))


def test_a_mac_runs_a_model_that_fits_in_what_other_programs_can_give_up(folder, monkeypatch):
    size = (folder / "model.safetensors").stat().st_size
    memory = SimpleNamespace(total=2 * size, available=size // 2, wired=size // 4)
    monkeypatch.setattr(psutil, "MACOS", True)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=size // 4))
    runner = LLM(folder, device="cpu").engine.runner
    assert runner.num_blocks == int(1.5 * size) // 4 // runner.bytes_per_block
    memory.wired = size
    with pytest.raises(ValueError, match="Choose a smaller model"):
        LLM(folder, device="cpu")
