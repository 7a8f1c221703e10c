"""Tokens against live Transformers, on real models and real text."""

import pytest
import torch
from transformers import AutoTokenizer

from minipaged.config import DEFAULT_MODEL
from minipaged.parity import load_reference, reference_greedy
from support.harness import crowded_pool, greedy, greedy_with_logits, harsh_llm

pytestmark = pytest.mark.hub

NEW_TOKENS = 18
PASSAGE = (
    "An operating system divides memory into pages of equal size. Each process sees a tidy range "
    "of addresses, while its pages lie wherever there happened to be room. A table maps one to "
    "the other, and the hardware consults it on every access. "
)
ENDINGS = ["The main benefit of this design is", "夏目漱石の代表作は", "君達は"]


@pytest.fixture(scope="module", params=["distilbert/distilgpt2", DEFAULT_MODEL])
def case(request):
    """Short prompts; and long ones that share 256 tokens and end just before token 512."""
    name = request.param
    model, tokenizer = load_reference(name), AutoTokenizer.from_pretrained(name)
    passage = tokenizer.encode(PASSAGE * 12)
    endings = [tokenizer.encode(ending) for ending in ENDINGS]
    short = [passage[:20] + ending for ending in endings]
    long = [passage[: 508 - len(ending)] + ending for ending in endings[:2]]
    references = {
        tuple(prompt): reference_greedy(model, prompt, NEW_TOKENS).token_ids
        for prompt in short + long + endings
    }
    return name, tokenizer, short, long, references


@pytest.mark.parametrize("block_size", [1, 3, 16, 256])
def test_with_chunking_prefix_hits_and_preemption(case, block_size, backend):
    name, _, short, long, references = case
    prompts, budget, common = (long, 200, 256) if block_size == 256 else (short, 13, 20)
    llm = harsh_llm(
        name,
        skip_tokenizer_init=True,
        attention_backend=backend,
        block_size=block_size,
        num_blocks=crowded_pool(prompts, common, NEW_TOKENS, block_size),
        max_num_batched_tokens=budget,
    )
    for result, _ in greedy_with_logits(llm, prompts, NEW_TOKENS):
        assert result.outputs[0].token_ids == references[tuple(result.prompt_token_ids)]
    stats = llm.engine.stats()
    assert stats.preemptions > 0
    assert stats.prefix_hit_tokens > 0
    assert llm.steps[0] == [(0, budget)]


def test_text_in_and_text_out(case):
    name, tokenizer, _, _, references = case
    llm = harsh_llm(name)
    for text, result in zip(ENDINGS, llm.generate(ENDINGS, greedy(NEW_TOKENS)), strict=True):
        expected = references[tuple(tokenizer.encode(text))]
        assert result.outputs[0].token_ids == expected
        assert result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
        assert "".join(llm.stream(text, greedy(NEW_TOKENS))) == result.outputs[0].text


def test_chat_ends_where_hugging_face_does():
    llm = harsh_llm(DEFAULT_MODEL)
    messages = [{"role": "user", "content": "What is the capital of Japan?"}]
    (result,) = llm.chat(messages, greedy(40))
    inputs = llm.get_tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = load_reference(DEFAULT_MODEL).generate(**inputs, max_new_tokens=40)
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected[0].tolist()
    assert result.outputs[0].finish_reason == "stop"
