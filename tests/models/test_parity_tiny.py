"""Tokens and logits against live Transformers, on tiny random models. See also test_hybrids.py."""

import functools

import pytest
import torch

from minipaged.parity import load_reference, reference_greedy
from support.harness import (
    assert_matches,
    assert_matches_hf,
    crowded_pool,
    generate,
    greedy,
    greedy_with_logits,
    harsh_llm,
    references_for,
)
from support.tiny import PLAIN, random_ids, tiny_model

NEW_TOKENS = 20


@functools.cache
def crowded_case(family, block_size):
    """Prompts with a common prefix, in a pool that holds them all but not their answers."""
    model = tiny_model(family)
    prefix = random_ids(max(block_size, 18))
    tails = [250, 249, 251] if block_size == 256 else [28, 21, 25]
    prompts = [prefix + random_ids(length, seed=length) for length in tails]
    num_blocks = crowded_pool(prompts, len(prefix), NEW_TOKENS, block_size)
    return model, prompts, references_for(model, prompts, NEW_TOKENS), num_blocks


@pytest.mark.parametrize("block_size", [1, 3, 16, 256])
@pytest.mark.parametrize("family", PLAIN)
def test_with_chunking_prefix_hits_and_preemption(family, block_size, backend):
    model, prompts, references, num_blocks = crowded_case(family, block_size)
    llm = harsh_llm(
        model,
        attention_backend=backend,
        block_size=block_size,
        num_blocks=num_blocks,
        max_num_batched_tokens=101 if block_size == 256 else 7,
    )
    assert_matches(llm, prompts, references, NEW_TOKENS)
    stats = llm.engine.stats()
    assert stats.preemptions > 0
    assert stats.prefix_hit_tokens > 0
    assert llm.steps[0][0][1] < len(prompts[0])  # the first prompt was split


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


SHORT = {"original_max_position_embeddings": 64}
OPTIONS = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.1}),
    ("llama", {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 80}),
    ("llama", {"num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 56}),
    ("llama", {"num_attention_heads": 32, "num_key_value_heads": 1, "hidden_size": 64}),
    ("llama", {"hidden_act": "gelu"}),
    ("llama", rope("default")),
    ("llama", rope("linear", factor=4.0)),
    ("llama", rope("dynamic", factor=4.0)),
    ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    ("llama", rope("longrope", short_factor=[1.5] * 6, long_factor=[4.0] * 6, **SHORT)),
    ("llama", rope("proportional", partial_rotary_factor=0.5)),
    ("qwen2", rope("yarn", factor=10.0, **SHORT)),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 5}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}),
    ("mistral", {"sliding_window": None, "head_dim": 96}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    ("gpt2", {"scale_attn_weights": False, "n_embd": 24}),
    ("gpt2", {"tie_word_embeddings": False, "n_inner": 50, "activation_function": "relu"}),
    ("gpt2", {"vocab_size": 50257, "layer_norm_epsilon": 0.1}),
]


@pytest.mark.parametrize(("family", "options"), OPTIONS, ids=str)
def test_config_options(family, options, backend):
    model = tiny_model(family, **options)
    llm = harsh_llm(model, attention_backend=backend)
    assert_matches_hf(llm, model, [random_ids(40), random_ids(3, seed=1)], 12)


def test_prompts_around_a_block_boundary(backend):
    model = tiny_model("llama")
    prompts = [random_ids(length, seed=length) for length in (1, 15, 16, 17, 32)]
    assert_matches_hf(harsh_llm(model, attention_backend=backend), model, prompts, NEW_TOKENS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint_gives_the_tokens_of_float32(dtype, backend, tmp_path):
    tiny_model("qwen2").to(dtype).save_pretrained(tmp_path)
    llm = harsh_llm(tmp_path, attention_backend=backend, skip_tokenizer_init=True)
    assert_matches_hf(llm, load_reference(tmp_path), [random_ids(30)], NEW_TOKENS)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_a_16_bit_dtype_keeps_logits_close(dtype, tolerance, backend):
    model = tiny_model("llama", initializer_range=0.1)
    prompts = [random_ids(30, seed) for seed in range(4)]
    llm = harsh_llm(model, attention_backend=backend, dtype=dtype)
    for prompt, (_, logits) in zip(prompts, greedy_with_logits(llm, prompts, 1), strict=True):
        expected = reference_greedy(model, prompt, 1).logits
        assert 1e-5 < (logits - expected).abs().max() / expected.abs().max() < tolerance


def test_a_checkpoint_with_a_repetition_penalty_and_two_end_tokens(backend, tmp_path):
    model = tiny_model("llama")
    prompts = [random_ids(60, seed) for seed in (1, 2)]
    ends = [reference_greedy(model, prompt, 12).token_ids[-1] for prompt in prompts]
    model.generation_config.update(eos_token_id=ends, repetition_penalty=1.5, max_new_tokens=30)
    model.save_pretrained(tmp_path)
    llm = harsh_llm(tmp_path, attention_backend=backend, skip_tokenizer_init=True)

    for prompt, end in zip(prompts, ends, strict=True):
        plain = generate(llm, prompt, greedy(30))  # the caller's params: no penalty
        assert plain.token_ids == reference_greedy(model, prompt, 30).token_ids
        assert (plain.token_ids[-1], plain.finish_reason, plain.stop_reason) == (end, "stop", None)

        as_shipped = model.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, 60))
        penalised = as_shipped[0, 60:].tolist()
        assert penalised != plain.token_ids
        assert generate(llm, prompt, None).token_ids == penalised
        assert generate(llm, prompt, greedy(30, repetition_penalty=1.5)).token_ids == penalised
