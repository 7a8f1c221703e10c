"""GGUF files that are damaged, or that we would misread. Nearly all are refused from the header."""

import copy
import random
import struct
import time

import numpy as np
import pytest

from minipaged.loading.pretrained import Pretrained
from minipaged_kernels.gguf_types import QUANT_TYPES
from support.gguf_files import File, Type, blocky_model, from_model, gguf, quantize
from support.harness import harsh_llm

ONES = np.ones((4, 256), np.float32)


@pytest.fixture(scope="module")
def files():
    return {name: from_model(blocky_model(name)) for name in ("llama", "gemma4_text", "lfm2_moe")}


@pytest.fixture
def llama(files):
    return copy.deepcopy(files["llama"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_refused(path, problem):
    with pytest.raises(ValueError, match=problem):
        Pretrained.open(path, None, False)


def load(path):
    return harsh_llm(path, attention_backend="reference", skip_tokenizer_init=True)


def patched(data, after, skip, layout, value):
    """With another number, `skip` bytes after the first occurrence of `after`."""
    start = data.index(after) + len(after) + skip
    return data[:start] + struct.pack(layout, value) + data[start + struct.calcsize(layout) :]


EMBEDDING = b"token_embd.weight"  # then 4 bytes of rank, 8 for each size, 4 of type and 8 of offset


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: b"", "only 0 bytes"),
        (lambda data: data[:500], "past the file's end.*cut off"),
        (lambda data: data[:-40], "its tensors need.*cut off"),
        (lambda data: b"\n<!DOCTYPE html><html>", "a web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: bytes(len(data)), "not a GGUF file"),
        (lambda data: patched(data, b"GGUF", 0, ">I", 3), "big-endian"),
        (lambda data: patched(data, b"GGUF", 0, "<I", 1), "version 1"),
        (lambda data: patched(data, b"GGUF", 4, "<Q", 2**60), "a list of 1,152,"),
        (lambda data: patched(data, b"GGUF", 12, "<Q", 2**40), "a list of 1,099,"),
        (lambda data: patched(data, b"GGUF", 20, "<Q", 2**62), "header is damaged"),
        (lambda data: patched(data, b"ggml.tokens", 8, "<Q", 2**31), "a list of 2,147,"),
        (lambda data: patched(data, b"ggml.tokens", 4, "<I", 9), "value of type 9"),
        (lambda data: data.replace(b"eos_token_id", b"bos_token_id"), "bos_token_id' twice"),
        (lambda data: data.replace(b"blk.1.attn_k", b"blk.0.attn_k"), "attn_k.weight' twice"),
        (lambda data: patched(data, EMBEDDING, 0, "<I", 10**6), "a list of 1,000,000"),
        (lambda data: patched(data, EMBEDDING, 4, "<Q", 0), r"cannot be \(263, 0\)"),
        (lambda data: patched(data, EMBEDDING, 12, "<Q", 2**61), "does not begin where"),
        (lambda data: patched(data, EMBEDDING, 20, "<I", Type.Q4_K), r"Q4_K cannot be \(263, 64"),
        (lambda data: patched(data, EMBEDDING, 20, "<I", Type.F16), "does not begin where"),
        (lambda data: patched(data, EMBEDDING, 20, "<I", 139), "type number 139"),
        (lambda data: patched(data, EMBEDDING, 24, "<Q", 2**63), "does not begin where"),
    ],
)
def test_damaged_files(llama, path, damage, problem):
    path.write_bytes(damage(llama.write(path).read_bytes()))
    assert_refused(path, f"model.gguf: .*{problem}")


@pytest.mark.parametrize(
    ("family", "settings", "problem"),
    [
        ("llama", {"block_count": 2**30}, "block_count must be an integer from 1 to"),
        ("llama", {"block_count": "2"}, "block_count must be an integer"),
        ("llama", {"block_count": 1}, "disagree about layer 1"),
        ("llama", {"block_count": 3}, "disagree about layer 2"),
        ("llama", {"embedding_length": 128}, "embedding_length must be 64"),
        ("llama", {"context_length": None}, "lacks llama.context_length"),
        ("llama", {"attention.head_count": 0}, "head_count must be an integer from 1"),
        ("llama", {"attention.head_count_kv": [2, 1]}, "head_count_kv must be the same"),
        ("llama", {"attention.head_count_kv": [2]}, "an entry for each layer"),
        ("llama", {"attention.key_length": 2**30}, "key_length must be an integer from"),
        ("llama", {"attention.value_length": 8}, "value_length must be 16"),
        ("llama", {"attention.layer_norm_rms_epsilon": float("nan")}, "a finite number"),
        ("llama", {"rope.dimension_count": 8}, "dimension_count must be 16"),
        ("llama", {"rope.scaling.type": "longrope"}, "scaling.type must be"),
        ("llama", {"rope.scaling.attn_factor": 2.0}, "arithmetic.*attn_factor = 2.0"),
        ("llama", {"logit_scale": 0.5}, "arithmetic.*llama.logit_scale = 0.5"),
        ("llama", {"expert_count": 8}, "mixture of experts"),
        ("llama", {"attention.causal": False}, "an encoder"),
        ("llama", {"pooling_type": 3}, "embeddings"),
        ("lfm2_moe", {"expert_gating_func": 1}, "expert_gating_func must be 2"),
        ("lfm2_moe", {"expert_count": 8}, r"8 experts, and a tensor of them is \(7,"),
        ("lfm2_moe", {"attention.sliding_window": 4}, "arithmetic.*sliding_window = 4"),
        ("gemma4_text", {"attention.sliding_window_pattern": [True] * 6}, "end with one that"),
        ("gemma4_text", {"feed_forward_length": [64] * 5 + [32]}, "the same, or twice"),
        ("gemma4_text", {"rope.scaling.factor": 8.0}, "arithmetic.*factor = 8.0"),
    ],
)
def test_settings(files, path, family, settings, problem):
    assert_refused(copy.deepcopy(files[family]).set(settings).write(path), problem)


def test_settings_that_do_nothing(llama, path):
    expected = Pretrained.open(llama.write(path), None, False).config
    llama.set({"expert_count": 0, "attention.causal": True, "vocab_size": 263})
    llama.set({"rope.scaling.type": "none", "rope.scaling.factor": 4.0})
    llama.metadata |= {"quantize.imatrix.file": "x", "general.tags": ["a"]}
    assert Pretrained.open(llama.write(path), None, False).config == expected


@pytest.mark.parametrize(
    ("architecture", "metadata", "tensors", "problem"),
    [
        ("llama", {"general.type": "adapter"}, {"x.lora_a": ONES}, "LoRA adapter"),
        ("clip", {}, {"v.patch_embd.weight": ONES}, "images or sound"),
        ("gemma4", {}, {"token_embd.weight": ONES, "v.patch_embd.weight": ONES}, "Ollama's own"),
        ("none", {"general.type": "imatrix"}, {"x.counts": ONES}, "importance matrix"),
        ("llama", {}, {}, "only a vocabulary"),
        ("mamba", {}, {"token_embd.weight": ONES}, "architecture is 'mamba'.*qwen3"),
    ],
)
def test_what_is_no_model_of_ours(path, architecture, metadata, tensors, problem):
    assert_refused(File(architecture, metadata, tensors).write(path), problem)


def test_rotated_weights(llama, path):
    llama.metadata["prism.hadamard.version"] = 1
    assert_refused(llama.write(path), "prism.hadamard.version = 1")


@pytest.mark.parametrize("kind", ["IQ2_XS", "TQ1_0", "MXFP4", "Q8_K"])
def test_other_types_are_refused_by_name(llama, path, kind):
    row_bytes = gguf.quant_shape_to_byte_shape((1, 256), Type[kind])
    llama.tensors["blk.1.ffn_up.weight"] = Type[kind], np.zeros(row_bytes, np.uint8)
    assert_refused(llama.write(path), f"type {kind}, which is not supported.*Q4_K")


@pytest.mark.parametrize("name", ["blk.0.attn_q_norm.weight", "blk.0.ffn_up.scale", "cls.weight"])
def test_a_tensor_that_has_no_place(llama, path, name):
    llama.tensors[name] = ONES
    assert_refused(llama.write(path), f"no place for tensor '{name.removeprefix('blk.0.')}'")


def test_divisors_that_we_cannot_follow(files, path):
    for family, divisors, problem in [
        ("llama", [1] * 7 + [0], "Each number of rope_freqs"),
        ("llama", [1] * 4, "must hold 8 numbers"),
        ("gemma4_text", [1] * 5 + [8] * 15, "ones, and then only huge"),
    ]:
        file = copy.deepcopy(files[family])
        file.tensors["rope_freqs.weight"] = np.array(divisors, np.float32)
        assert_refused(file.write(path), problem)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("blk.0.attn_k.weight", np.ones((64, 64)), r"k_proj.*\(64, 64\), and the header says 32"),
        ("blk.0.attn_v.weight", np.ones((64, 64)), r"v_proj.weight' is \(64, 64\)"),
        ("output_norm.weight", np.full(64, np.inf), "norm.weight.*not finite"),
        ("output.bias", np.ones(263), "no place for these tensors.*lm_head.bias"),
    ],
)
def test_what_shows_only_in_the_weights(llama, path, name, tensor, problem):
    llama.tensors[name] = tensor.astype(np.float32)
    with pytest.raises(ValueError, match=problem):
        load(llama.write(path))


@pytest.mark.parametrize("kind", QUANT_TYPES)
def test_a_scale_that_is_not_finite(llama, path, kind):
    """We refuse just those blocks whose values the `gguf` package finds not to be finite."""
    good = quantize(ONES, Type[kind])
    size = QUANT_TYPES[kind].block_bytes
    damaged = {f"{start}": good.copy() for start in range(0, size, 2)}
    for start, data in damaged.items():
        data[-1, -size:][int(start) : int(start) + 2] = [0, 0x7C]
    llama.tensors["blk.0.ffn_up.weight"] = Type[kind], good
    model = Pretrained.open(llama.write(path), None, False).origin
    name = "layers.0.mlp.up_proj.weight"
    refused = 0
    for data in damaged.values():
        with path.open("r+b") as file:
            file.seek(model.contents[f"model.{name}"].offset)
            file.write(data.tobytes())
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(gguf.dequantize(data, Type[kind])).all()
        if is_finite:
            model.checkpoint().take(name)
        else:
            refused += 1
            with pytest.raises(ValueError, match=r"up_proj.*scale is not finite"):
                model.checkpoint().take(name)
    assert refused


def test_parts_that_are_missing_renamed_or_of_two_saves(llama, tmp_path):
    for folder, most in [("a", 8), ("b", 9)]:
        llama.write(tmp_path / folder / "m.gguf", split_max_tensors=most)
    first, second, third = sorted((tmp_path / "a").iterdir())
    intact = second.read_bytes()
    for other in (tmp_path / "b" / second.name, third):
        second.write_bytes(other.read_bytes())
        assert_refused(first, "not from one save")
    second.write_bytes(intact[:-100])
    assert_refused(first, "00002-of-00003.gguf: .*cut off")
    second.unlink()
    assert_refused(third, "3 parts, and .* lacks m-00002-of-00003.gguf")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "one of 3 parts")


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "lfm2_moe"])
def test_any_damage_to_a_header_is_harmless_or_refused_quickly(files, path, family):
    file = copy.deepcopy(files[family])
    file.metadata = {key: v for key, v in file.metadata.items() if not key.startswith("tokenizer.")}
    data, generator = file.write(path).read_bytes(), random.Random(0)
    settings_end = data.index(b".weight")
    header_end = data.rindex(b".weight") + 40
    refused = 0
    for attempt in range(150):
        place = generator.randrange(settings_end if attempt % 2 else header_end)
        change = generator.choice([b"\0", b"\1", b"\x7f", b"\xff" * 4, generator.randbytes(2)])
        rest = b"" if attempt % 10 == 0 else data[place + len(change) :]
        path.write_bytes(data[:place] + change + rest)
        start = time.process_time()
        try:
            Pretrained.open(path, None, False)
        except ValueError:
            refused += 1
        assert time.process_time() - start < 3
    assert refused > 75
