"""A GGUF file goes wherever a model goes."""

import json
import re
import sys

import numpy as np
import psutil
import pytest
import torch

from minipaged.batch.fingerprint import ModelFiles
from minipaged.loading import footprint
from minipaged.loading.layout import read_vocab_size
from minipaged.loading.pretrained import Pretrained
from minipaged.models.bridge.support import count_parameters
from minipaged.parity import load_reference
from support.commands import invoke
from support.gguf_files import MIXED, File, blocky_model, from_model, tokenizer_metadata
from support.harness import assert_matches_hf, generate, greedy, greedy_with_logits, harsh_llm
from support.tiny import VOCAB_SIZE, byte_tokenizer, random_ids

REFERENCE = "--attention-backend", "reference", "--num-blocks", 64


def llama():
    return from_model(blocky_model("llama"))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return llama().quantize(*MIXED).write(tmp_path_factory.mktemp("gguf") / "model.gguf")


def start(model, **options):
    return harsh_llm(model, attention_backend="reference", **options)


def test_its_tokenizer_template_and_end_token(path):
    llm = start(path)
    (result,) = llm.chat([{"role": "user", "content": "é"}], greedy(2), use_tqdm=False)
    assert result.prompt_token_ids == byte_tokenizer().encode("user: é\nassistant:")
    assert Pretrained.open(path, None, False).end_token_ids == {1}


def test_tokenizer_may_name_a_file_or_a_folder(path, tiny_folder, tmp_path):
    vocabulary = File("bert", tokenizer_metadata(VOCAB_SIZE)).write(tmp_path / "vocabulary.gguf")
    for model, tokenizer, count in [
        (tiny_folder, vocabulary, 2),  # only the files' has a token for "zq"
        (tiny_folder, tmp_path, 2),
        (path, tiny_folder, 3),
    ]:
        assert len(start(model, tokenizer=tokenizer).get_tokenizer().encode("zq")) == count
    byte_tokenizer().save_pretrained(tmp_path)
    assert len(start(path, tokenizer=tmp_path).get_tokenizer().encode("zq")) == 3


def test_sampling_defaults(path, tmp_path, caplog):
    assert start(path).get_default_sampling_params().temperature == 0
    file = llama()
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1, "mirostat": 2}
    file.metadata |= {f"general.sampling.{name}": value for name, value in sampling.items()}
    params = start(file.write(tmp_path / "m.gguf")).get_default_sampling_params()
    assert (params.temperature, params.top_k, params.top_p) == (0.6, 20, 0.95)
    assert params.repetition_penalty == 1.1 and "not followed: mirostat" in caplog.text


def test_verify_says_what_it_compares(path):
    flags = "--prompt", "Hello", "--max-tokens", 8, *REFERENCE
    default = invoke("verify", path, *flags).output
    assert "exact values" in default and "pass --dtype float32" in default
    assert 0 < float(re.search(r"divergence +(\S+)", default)[1]) < 0.05
    exact = invoke("verify", path, *flags, "--dtype", "float32").output
    assert "exact values" in exact and "Parity: 1 of 1" in exact


def test_the_memory_that_it_needs(tmp_path, monkeypatch):
    file = from_model(blocky_model("llama", width=256)).quantize("Q4_0")
    path = file.write(tmp_path / "model.gguf")
    pretrained, size = Pretrained.open(path, None, False), path.stat().st_size
    parameters = count_parameters(pretrained.config)
    kept, expanded = (
        footprint.loaded_bytes(pretrained, parameters, torch.float32, False, False, keeps)
        for keeps in (True, False)
    )
    assert kept == pytest.approx(size, rel=0.04)
    assert expanded == pytest.approx(4 * parameters, rel=0.01)
    monkeypatch.setattr(footprint, "available_memory", lambda: 2 * size)
    start(path)
    with pytest.raises(ValueError, match="The model needs"):
        start(path, dtype="float32")
    for flags, per_token in [((), "1,024"), (("--dtype", "float32"), "2,048")]:
        table = invoke("plan", path, "--memory", "1GB", *flags).output
        assert re.search(rf"KV bytes per token.* {per_token} \W*$", table, re.MULTILINE)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's mappings")
def test_the_file_is_let_go_after_each_tensor(path):
    def mappings():
        return [each for each in psutil.Process().memory_maps(False) if each.path == str(path)]

    checkpoint = Pretrained.open(path, None, False).checkpoint()
    tensor = checkpoint.take("lm_head.weight")
    assert len(mappings()) == 1
    del tensor
    llm = start(path)
    assert not mappings() and llm


def test_as_a_draft_model(path, tmp_path):
    target = llama().write(tmp_path / "target.gguf")
    expected = generate(start(target), "Hello", greedy(12)).token_ids
    llm = start(target, speculative_config={"model": path, "num_speculative_tokens": 3})
    assert generate(llm, "Hello", greedy(12)).token_ids == expected


def test_split_among_ranks(path):
    llm = start(path, tensor_parallel_size=2, dtype="float32")
    try:
        assert_matches_hf(llm, load_reference(path), [random_ids(9)], 8)
    finally:
        llm.close()


def test_split_among_ranks_it_stays_quantised(path):
    ((_, whole),) = greedy_with_logits(start(path), [random_ids(9)], 1)
    with start(path, tensor_parallel_size=2) as llm:
        assert llm.engine.runner.backend.keeps_quantized
        ((_, split),) = greedy_with_logits(llm, [random_ids(9)], 1)
    assert (split - whole).norm() < 0.01 * whole.norm()


def test_an_adapter_cannot_have_it_as_its_base(path, tmp_path):
    options = {"peft_type": "LORA", "base_model_name_or_path": str(path)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(options))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(ValueError, match="is a GGUF model, and an adapter needs the original"):
        start(tmp_path)


def test_the_vocabulary_size_of_a_model_that_we_cannot_run(tmp_path):
    file = File("mamba", {}, {"token_embd.weight": np.ones((77, 4), np.float32)})
    assert read_vocab_size(str(file.write(tmp_path / "model.gguf"))) == 77


def test_fingerprints(tmp_path, tiny_folder):
    def fingerprint(file, name, tokenizer=None, **options):
        file.write(tmp_path / name / "model.gguf", **options)
        return ModelFiles(Pretrained.open(tmp_path / name, None, False), tokenizer).fingerprint()

    plain = fingerprint(llama(), "plain")
    assert fingerprint(llama(), "split", split_max_tensors=8) == plain
    tuned, templated = llama(), llama()
    tuned.tensors["token_embd.weight"][101] += 1
    templated.metadata["tokenizer.chat_template"] = "hello"
    others = [tuned, templated, llama().quantize("Q8_0"), llama().set({"rope.freq_base": 5e5})]
    found = {fingerprint(file, str(index)) for index, file in enumerate(others)}
    assert len(found | {plain, fingerprint(llama(), "plain", str(tiny_folder))}) == 6


def test_a_batch_file(path, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Hello\nWorld\n")
    output = tmp_path / "results.jsonl"
    invoke("generate", "-m", path, "-i", prompts, "-o", output, "--max-tokens", 4, *REFERENCE)
    assert json.dumps(generate(start(path), "World", greedy(4)).text, ensure_ascii=False) in (
        output.read_text("utf-8")
    )
