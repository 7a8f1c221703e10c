"""A GGUF file computes what the model that it was made from does, or its own exact values."""

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING

from minipaged.loading.pretrained import Pretrained
from minipaged.models.rope import context_limit, rope_frequencies
from minipaged.parity import load_reference
from minipaged_kernels.gguf_types import QUANT_TYPES
from minipaged_kernels.matrices import QuantizedMatrix
from support.gguf_files import ARCHITECTURES, MIXED, blocky_model, from_model
from support.harness import assert_matches_hf, greedy_with_logits, harsh_llm
from support.tiny import random_ids

PROMPTS = [random_ids(23), random_ids(5, seed=1)]
FAMILIES = [family for family in ARCHITECTURES if family in CONFIG_MAPPING]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "beta_fast": 2.0}
YARN |= {"original_max_position_embeddings": 160}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
QKV = "attn_qkv", "attn_q", "attn_k", "attn_v"


def start(path, **options):
    return harsh_llm(path, attention_backend="reference", skip_tokenizer_init=True, **options)


def assert_same_as(model, path, **options):
    model.generation_config.eos_token_id = 1  # as in the file
    assert_matches_hf(start(path, **options), model, PROMPTS, 8)


@pytest.mark.parametrize(
    ("family", "changes"),
    [(family, {}) for family in FAMILIES]
    + [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 3.0}}),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.0}}),
        ("qwen3", {"rope_parameters": YARN | {"attn_factor": 0.878}}),
        ("qwen3_5_text", {"linear_num_value_heads": 2}),
        (
            "gemma4_text",
            {"enable_moe_block": False, "attention_k_eq_v": False, "num_experts": None},
        ),
    ],
)
def test_an_unquantised_file_is_the_model_that_it_was_made_from(family, changes, tmp_path):
    if changes.get("enable_moe_block") is False:
        changes = changes | {"top_k_experts": None}
    model = blocky_model(family, **changes)
    assert_same_as(model, from_model(model).write(tmp_path / "model.gguf"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_file_in_float32_and_as_stored(family, tmp_path):
    model = blocky_model(family, initializer_range=0.15)
    path = from_model(model).quantize(*MIXED).write(tmp_path / "model.gguf")
    reference = load_reference(path)
    assert_same_as(reference, path, dtype="float32")

    # The reference shares our renaming, so see that it is near the original. As stored, only
    # activations are rounded.
    prompt = torch.tensor(PROMPTS[:1])
    original, exact = (each(prompt).logits[0, -1].detach() for each in (model, reference))
    ((_, logits),) = greedy_with_logits(start(path), PROMPTS[:1], 1)
    assert (logits[0] - exact).norm() < (original - exact).norm() / 2
    assert (original - exact).norm() < 0.9 * original.norm()


def test_every_type_in_one_file(tmp_path):
    file = from_model(blocky_model("llama", width=256, initializer_range=0.1))
    path = file.quantize(*QUANT_TYPES, "BF16", "F16").write(tmp_path / "model.gguf")
    pretrained = Pretrained.open(path, None, False)
    assert pretrained.is_quantized and pretrained.stored_dtype == torch.bfloat16
    checkpoint = pretrained.checkpoint()
    matrices = [each for each in map(checkpoint.take, checkpoint) if len(each.shape) == 2]
    kept = {each.type.name for each in matrices if isinstance(each, QuantizedMatrix)}
    assert kept == set(QUANT_TYPES)
    assert_same_as(load_reference(path), path, dtype="float32")


def test_q_k_and_v_each_keep_their_own_type(tmp_path):
    file = from_model(blocky_model("llama")).quantize("Q8_0", "Q4_0", "Q5_1")
    path = file.write(tmp_path / "model.gguf")
    checkpoint = Pretrained.open(path, None, False).checkpoint()
    types = [checkpoint.take(f"layers.0.self_attn.{x}_proj.weight").type.name for x in "qkv"]
    assert types == [file.tensors[f"blk.0.attn_{x}.weight"][0].name for x in "qkv"]
    assert len(set(types)) == len(start(path).engine.runner.model.layers[0].qkv.parts) == 3


@pytest.mark.parametrize(("kind", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_sixteen_bits(kind, dtype, tmp_path):
    model = blocky_model("llama").to(dtype).float()
    path = from_model(model).quantize(kind).write(tmp_path / "model.gguf")
    pretrained = Pretrained.open(path, None, False)
    assert pretrained.stored_dtype == dtype and not pretrained.is_quantized
    assert_same_as(load_reference(path), path)


@pytest.mark.parametrize(
    ("family", "fusions"),
    [
        ("qwen2", [QKV]),
        ("gemma4_text", [QKV]),
        ("qwen3_5_moe_text", [QKV, ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")]),
        (
            "qwen3_5_text",
            [
                ("attn_qkv_gate", "attn_qkv", "attn_gate"),
                ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
            ],
        ),
    ],
)
def test_matrices_that_the_converter_has_stacked(family, fusions, tmp_path):
    file = from_model(model := blocky_model(family))
    for fusion in fusions:
        count = len(file.tensors)
        assert len(file.fuse(*fusion).tensors) < count
    assert_same_as(model, file.write(tmp_path / "model.gguf"))


def test_layers_that_guess_later_tokens_are_left_out(tmp_path):
    file = from_model(model := blocky_model("qwen3_5_text"))
    file.set({"block_count": 5, "nextn_predict_layers": 1, "full_attention_interval": 2})
    file.set({"attention.recurrent_layers": None})
    for name in ("nextn.eh_proj", "attn_q"):
        file.tensors[f"blk.4.{name}.weight"] = np.ones((8, 8), np.float32)
    assert_same_as(model, file.write(tmp_path / "model.gguf"))


def test_llama_3s_divisors_apply_to_its_whole_context(tmp_path):
    model = blocky_model("llama", rope_parameters=LLAMA3, max_position_embeddings=131072)
    config = Pretrained.open(from_model(model).write(tmp_path / "model.gguf"), None, False).config
    frequencies, scale = rope_frequencies(config, config.head_dim)
    torch.testing.assert_close(frequencies, model.model.rotary_emb.inv_freq, rtol=1e-6, atol=0)
    assert scale == 1 and context_limit(config) == (131072, "that is the model's context length")


def test_the_head_is_tied_only_if_no_part_has_it(tmp_path):
    file = from_model(model := blocky_model("llama"))
    assert list(file.tensors)[-1] == "output.weight"
    file.write(tmp_path / "model.gguf", split_max_tensors=8, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    assert_same_as(model, parts[1])
    del file.tensors["output.weight"]
    file.write(tmp_path / "tied" / "model.gguf", split_max_tensors=8)
    assert Pretrained.open(tmp_path / "tied", None, False).config.tie_word_embeddings


def test_another_alignment(tmp_path):
    file = from_model(model := blocky_model("llama"))
    file.metadata["general.alignment"] = 4096
    assert_same_as(model, file.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma4_text"])
def test_on_transformers_code(family, tmp_path):
    path = from_model(blocky_model(family)).quantize(*MIXED).write(tmp_path / "model.gguf")
    assert_same_as(load_reference(path), path, model_impl="transformers")
