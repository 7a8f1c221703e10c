"""Decoders that we have no definition of, on Transformers' code and our attention."""

import copy
import logging
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from minipaged.loading.pretrained import Pretrained
from minipaged.models.bridge.layers import KernelLinear
from minipaged.models.families import FAMILIES
from minipaged.parity import load_reference
from support.harness import (
    ROOT,
    assert_matches,
    assert_matches_hf,
    crowded_pool,
    harsh_llm,
    references_for,
)
from support.tiny import OTHERS, random_ids, tiny_model

COMMON = random_ids(12)
PROMPTS = [COMMON + random_ids(length, seed=length) for length in (1, 9, 4)]


def lively(family, **overrides):
    """With a tied head, a random Gemma only ever repeats its last token."""
    return tiny_model(family, **{"tie_word_embeddings": "gemma" not in family} | overrides)


@pytest.mark.parametrize("family", [*OTHERS, "gemma4_text", "gemma4_unified_text"])
def test_hugging_faces_tokens_with_chunks_hits_and_preemption(family, backend, tmp_path):
    model = lively(family, tie_word_embeddings=family == "opt")
    model.save_pretrained(tmp_path)
    options = {"block_size": 4, "max_num_batched_tokens": 7, "attention_backend": backend}
    pool = crowded_pool(PROMPTS, len(COMMON), 16, block_size=4)
    options["model_impl"] = "transformers"
    if family == "phi3":  # all its layers free the blocks that have left their window
        pool -= 2
    given = tmp_path if backend == "cpu" else model
    llm = harsh_llm(given, num_blocks=pool, skip_tokenizer_init=True, **options)
    assert_matches_hf(llm, model, PROMPTS, 16)
    assert llm.engine.stats().preemptions and llm.engine.stats().prefix_hit_tokens
    assert llm.steps[0] == [(0, 7)]
    kinds = {type(module) for module in llm.engine.runner.model.hf.modules()}
    assert (KernelLinear in kinds, torch.nn.Linear in kinds) == (backend == "cpu", backend != "cpu")


def test_the_docs_list_exactly_the_families_that_are_tested():
    page = (ROOT / "docs" / "models.md").read_text("utf-8").split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)[1:] == [*FAMILIES, *OTHERS]


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_model_impl_chooses_and_says_which(family, caplog):
    model = tiny_model(family)
    with caplog.at_level(logging.INFO, "minipaged"):
        harsh_llm(model)
        assert_matches_hf(harsh_llm(model, model_impl="transformers"), model, PROMPTS, 8)
    first, second = (message for message in caplog.messages if message.startswith("Running"))
    assert "our own" in first and "Transformers' code" in second
    with pytest.raises(ValueError, match=r"our own model definitions.*'olmo2'"):
        harsh_llm(tiny_model("olmo2"), model_impl="native")


def test_a_bfloat16_checkpoint_gives_the_tokens_of_float32(tmp_path):
    lively("gemma").bfloat16().save_pretrained(tmp_path)  # its embeddings are scaled by sqrt(72)
    llm = harsh_llm(tmp_path, skip_tokenizer_init=True)
    assert_matches_hf(llm, load_reference(str(tmp_path)), PROMPTS, 8)


def test_weights_are_not_rounded_to_what_the_config_claims(tmp_path):
    model = tiny_model("olmo2")
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    assert_matches_hf(harsh_llm(tmp_path, skip_tokenizer_init=True), model, PROMPTS, 8)


@pytest.mark.triton
def test_on_the_triton_back_end():
    model = lively("gemma3_text")
    llm = harsh_llm(model, attention_backend="triton", device="auto")
    assert_matches_hf(llm, model, PROMPTS[:1], 4)


def test_the_users_model_works_as_before_and_is_no_longer_needed(backend):
    model = lively("phi3").train()
    before, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    llm = harsh_llm(model, attention_backend=backend)
    assert model.training and model.config.to_dict() == config
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    references = references_for(model.eval(), PROMPTS, 8)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_matches(llm, PROMPTS, references, 8)


@pytest.mark.parametrize(
    ("family", "problem"),
    [
        ("t5", "encoder-decoder"),
        ("bert", "not a causal"),
        ("jamba", "state-space"),
        ("qwen3_next", "state-space|linear_attention"),
        ("gemma2", "attn_logit_softcapping"),
        ("paligemma", "multimodal"),
        ("deepseek_v3", "kv_lora_rank"),
        ("gpt_oss", "s_aux"),
        ("stablelm", "drop the keyword"),
        ("diffllama", "more than once in a layer"),
        ("xglm", "not all its layers use"),
    ],
)
def test_refused_by_name_from_the_config_alone(tmp_path, family, problem):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"'{family}' is not supported: .*({problem})"):
        Pretrained.open(tmp_path, None, False)  # which is all that `plan` does


def test_refused_by_the_probe():
    with pytest.raises(
        ValueError, match=r"'olmo2' is not supported: .*sliding window is not where"
    ):
        harsh_llm(tiny_model("olmo2", sliding_window=100))


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda forward, x, **given: forward(x, **given | {"paged": None}), "drop the keyword"),
        (lambda forward, x, **given: forward(x + x.roll(1, 1), **given), "its own logits"),
        (lambda forward, x, **given: x, "not all its layers"),
    ],
)
def test_the_probe_notices_what_a_layer_does_behind_our_back(monkeypatch, fault, problem):
    model = tiny_model("olmo2")
    layer = type(model.model.layers[0])
    own = layer.forward

    def forward(self, x, **given):
        is_faulty = self.self_attn.layer_idx == 1 and ("paged" in given or "logits" in problem)
        run = own.__get__(self)
        return fault(run, x, **given) if is_faulty else run(x, **given)

    monkeypatch.setattr(layer, "forward", forward)
    with pytest.raises(ValueError, match=problem):
        harsh_llm(model)


def test_a_missing_tensor_is_an_error(tmp_path):
    tiny_model("olmo2").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"no tensor 'model\.norm\.weight'"):
        harsh_llm(tmp_path, skip_tokenizer_init=True)
