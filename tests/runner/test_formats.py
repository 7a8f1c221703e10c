"""The engine in its cheaper formats: how far from float32, how much memory, and what is refused."""

import math
import re
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from minipaged import LLM
from minipaged.cli import app
from minipaged.config import DEFAULT_MODEL
from minipaged.distance import Answer, measure_distance
from minipaged.models.bridge.model import KernelLinear
from minipaged.parity import load_reference
from minipaged.runner.devices import FallbackWarning
from minipaged_kernels.cpu import products, self_check, target
from minipaged_kernels.cpu.quantized import PlainIntegerLinear
from support.harness import CHEAPER_FORMATS, greedy_with_logits, harsh_llm
from support.tiny import FAMILIES, OTHERS, random_ids, tiny_model

PROMPTS = [random_ids(length, seed=length) for length in (21, 9, 40)]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "Give me a recipe for lentil soup.",
    "Explain virtual memory to a child.",
    "What were the causes of the First World War?",
    "Write a short letter asking a landlord to mend the heating.",
]


def distance_of(llm, reference, prompts, max_tokens):
    answers = [
        Answer(result.prompt_token_ids, result.outputs[0].token_ids, list(logits))
        for result, logits in greedy_with_logits(llm, prompts, max_tokens)
    ]
    return measure_distance(reference, answers)


def test_the_distance_by_hand():
    theirs = torch.tensor([[[9.0, 1, 1], [0.5, 0.5, 0], [0.6, 0.3, 0.1]]]).log()
    ours = torch.tensor([[0.75, 0.2, 0.05], [0.3, 0.6, 0.1]]).log() + 7
    answer = Answer([0, 0], [0, 1], list(ours))
    distance = measure_distance(lambda ids: SimpleNamespace(logits=theirs), [answer])
    kl = 0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.2) + 0.3 * math.log(2)
    assert distance == pytest.approx((2, kl / 2, 0.5))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("formats", "most_kl", "least_same"),
    [
        pytest.param({"kv_cache_dtype": "float16"}, 2e-6, 0.99, marks=pytest.mark.exhaustive),
        pytest.param({"dtype": "bfloat16"}, 2e-4, 0.98, marks=pytest.mark.exhaustive),
        ({"quantization": "int8"}, 4e-3, 0.95),
    ],
    ids=str,
)
def test_the_distance_from_float32_on_real_text(formats, most_kl, least_same):
    llm = harsh_llm(DEFAULT_MODEL, **formats)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = llm.get_tokenizer().apply_chat_template(chats, add_generation_prompt=True)
    distance = distance_of(llm, load_reference(DEFAULT_MODEL), prompts["input_ids"], 80)
    assert distance.positions > 400
    assert 1e-8 < distance.mean_kl < most_kl and distance.same_best >= least_same


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_int8_in_every_family(family, backend):
    """These have stacked matrices, tied heads, and widths that are no multiple of a group."""
    # Mixtral uses all its experts here: with a choice among them, any rounding can change it.
    extra = {
        "opt": {"init_std": 0.1},
        "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
    }
    model = tiny_model(family, initializer_range=0.1, **extra.get(family, {}))
    llm = harsh_llm(model, quantization="int8", kv_cache_dtype="float32", attention_backend=backend)
    assert 1e-7 < distance_of(llm, model, PROMPTS, 4).mean_kl < 4e-3
    if family in OTHERS:
        assert isinstance(llm.engine.runner.model.hf.get_output_embeddings(), KernelLinear)


@pytest.mark.parametrize("formats", CHEAPER_FORMATS, ids=str)
def test_transformers_code_with_a_window_in_each_format(formats):
    model = tiny_model("gemma3_text", initializer_range=0.1)
    assert 1e-9 < distance_of(harsh_llm(model, **formats), model, PROMPTS, 4).mean_kl < 4e-3


def test_a_tied_head_is_quantised_once():
    model = harsh_llm(tiny_model("qwen3", hidden_size=64), quantization="int8").engine.runner.model
    assert model.head is model.embedding
    assert model.head.panels.nbytes == len(model.head.bias) * 64 * 34 / 32


@pytest.mark.parametrize(
    ("options", "kv_dtype"),
    [
        ({}, torch.float32),
        ({"kv_cache_dtype": torch.bfloat16}, torch.bfloat16),
        ({"dtype": "bfloat16"}, torch.float16),
        ({"dtype": "bfloat16", "attention_backend": "reference"}, torch.bfloat16),
        ({"dtype": "bfloat16", "kv_cache_dtype": "float32"}, torch.float32),
        ({"quantization": "int8"}, torch.float16),
    ],
    ids=str,
)
def test_a_16_bit_cache_holds_twice_the_tokens(options, kv_dtype):
    llm = harsh_llm(tiny_model("llama"), num_blocks=None, kv_cache_memory_bytes=614400, **options)
    assert llm.engine.runner.backend.kv_dtype == kv_dtype
    assert llm.engine.runner.num_blocks == (100 if kv_dtype == torch.float32 else 200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "awq"}, "quantization.*int8.*awq"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype.*fp8"),
        ({"quantization": "int8", "device": "cuda"}, "quantization='int8' has no GPU"),
    ],
)
def test_formats_that_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        LLM("never-fetched", **options)


def test_after_a_failed_check_the_logits_are_the_same(monkeypatch):
    def logits(llm):
        return greedy_with_logits(llm, PROMPTS[:1], 5)[0][1]

    model = tiny_model("llama")
    expected = logits(harsh_llm(model, quantization="int8"))
    monkeypatch.setattr(self_check, "TOLERANCE", -1)
    # Plain code has no need to limit pairs, so it would round more finely than x86 without VNNI.
    same_rounding = products.PLAIN_INT8._replace(limits_pairs=products.INT8.limits_pairs)
    monkeypatch.setattr(products, "PLAIN_INT8", same_rounding)
    with pytest.warns(FallbackWarning, match="failed its check"):
        llm = harsh_llm(model, quantization="int8")
    assert llm.engine.runner.backend.layer is PlainIntegerLinear
    assert torch.equal(logits(llm), expected)


def test_a_processor_that_cannot_convert_float16(monkeypatch):
    monkeypatch.setattr(target, "CONVERTS_FLOAT16", False)
    with pytest.warns(FallbackWarning, match="Using a bfloat16 cache"):
        llm = harsh_llm(tiny_model("llama"), kv_cache_dtype="float16")
    assert llm.engine.runner.backend.kv_dtype == torch.bfloat16


def test_verify_reports_the_distance(tiny_folder):
    def verify(*flags):
        result = CliRunner().invoke(app, ["verify", str(tiny_folder), "--prompt", "hi", *flags])
        assert result.exit_code == 0, result.output
        return float(re.search(r"KL divergence +(\S+)", result.stdout)[1]), result.stdout

    llm = harsh_llm(tiny_folder, quantization="int8")
    expected = distance_of(llm, load_reference(tiny_folder), [llm.get_tokenizer().encode("hi")], 32)
    kl, text = verify("--quantization", "int8")
    assert kl == pytest.approx(expected.mean_kl, rel=0.06)
    assert f"{expected.positions} positions" in text and f"{expected.same_best:.1%}" in text
    assert 0 < verify("--kv-cache-dtype", "float16")[0] < kl / 10
