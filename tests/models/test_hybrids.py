"""Models with windows, states, shared K/V and experts, against live Transformers."""

import functools
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from minipaged import LLM, BeamSearchParams, SamplingParams
from minipaged.parity import load_reference, reference_beams
from support.checkpoints import assert_loads_as, edit_config, rename_weights
from support.harness import (
    as_prompt,
    assert_matches,
    assert_matches_hf,
    generate,
    greedy,
    greedy_with_logits,
    harsh_llm,
    references_for,
    under_pressure,
)
from support.speculating import (
    assert_accepted_and_rejected,
    record_guesses,
    scripted_llm,
    speculating_llm,
)
from support.tiny import HYBRIDS, byte_tokenizer, random_ids, tiny_model

EVERY = [*HYBRIDS, "mistral", "qwen2"]
NEW_TOKENS = 20
PROMPTS = [random_ids(length, seed=length) for length in (26, 1, 5, 2)]


@functools.cache
def case(family):
    model = tiny_model(family)
    return model, references_for(model, PROMPTS, NEW_TOKENS)


@pytest.mark.parametrize("block_size", [1, 3, 16, 256])
@pytest.mark.parametrize("family", EVERY)
def test_alone_batched_and_chunked(family, block_size, backend):
    model, references = case(family)
    options = {"attention_backend": backend, "block_size": block_size}
    llm = harsh_llm(model, num_blocks=12 + 600 // block_size, max_num_batched_tokens=7, **options)
    assert_matches(llm, PROMPTS[:1], references[:1], NEW_TOKENS)
    assert llm.steps[:2] == [[(0, 7)], [(7, 14)]]
    assert_matches(llm, PROMPTS, references, NEW_TOKENS)
    assert max(map(len, llm.steps)) == len(PROMPTS)


@pytest.mark.parametrize(("mode", "event"), [("recompute", "preemptions"), ("swap", "swaps")])
@pytest.mark.parametrize("family", EVERY)
def test_preempted(family, mode, event):
    model, references = case(family)
    options = {"block_size": 3, "max_num_batched_tokens": 7, "preemption_mode": mode}
    run = functools.partial(
        assert_matches, prompts=PROMPTS, references=references, max_tokens=NEW_TOKENS
    )
    llm = under_pressure(functools.partial(harsh_llm, model, **options), run, event)
    assert llm.engine.stats().preemptions > 0


@pytest.mark.parametrize("family", EVERY)
def test_with_drafts(family, backend):
    model, references = case(family)
    answers = {tuple(p): r.token_ids for p, r in zip(PROMPTS, references, strict=True)}
    llm = scripted_llm(
        model,
        lambda choice: answers[tuple(choice.request.prompt_token_ids)],
        "random",
        most=5,
        block_size=3,
        num_blocks=400,
        attention_backend=backend,
    )
    results = llm.generate([*map(as_prompt, PROMPTS)], greedy(NEW_TOKENS))
    assert [result.outputs[0].token_ids for result in results] == [*answers.values()]
    assert_accepted_and_rejected(llm)


@pytest.mark.parametrize("family", ["gemma4_text", "lfm3", "qwen3_5_moe_text"])
def test_as_a_draft_model(family):
    """It drafts for itself in int8. A guess's logits have the same bits as those of a model that
    never saw a rejected token, so its windows and states were rolled back rightly."""
    model = tiny_model(family, initializer_range=0.1)
    config = {"model": model, "num_speculative_tokens": 4, "prompt_lookup_min": 30}
    llm = speculating_llm(model, config, block_size=4, num_blocks=200)
    guesses = record_guesses(llm)
    params = SamplingParams(temperature=1, seed=0, max_tokens=60)
    assert generate(llm, PROMPTS[0], params) == generate(harsh_llm(model), PROMPTS[0], params)
    assert_accepted_and_rejected(llm)

    contexts, logits = zip(*guesses, strict=True)
    fresh = harsh_llm(model, quantization="int8", block_size=4, num_blocks=2000)
    expected = [each for _, each in greedy_with_logits(fresh, contexts, 1)]
    assert len(guesses) > 40 and torch.equal(torch.stack(logits), torch.cat(expected))


@pytest.mark.parametrize("family", EVERY)
def test_beams_that_change_parents_and_samples_that_fork(family):
    model, _ = case(family)
    llm, prompt = harsh_llm(model, block_size=4, num_blocks=200), PROMPTS[0]
    (found,) = llm.beam_search(as_prompt(prompt), BeamSearchParams(max_tokens=12))
    assert [beam.tokens for beam in found.sequences] == reference_beams(model, prompt, 4, 12)
    copies = llm.engine.stats().copies
    assert copies > 3 * len(llm.engine.runner.layout.windows)  # more than the first fork's

    params = SamplingParams(n=3, temperature=1, seed=0, max_tokens=12, logprobs=0)
    (result,) = llm.generate(as_prompt(prompt), params)
    assert len({tuple(choice.token_ids) for choice in result.outputs}) == 3
    for choice in result.outputs:
        with torch.no_grad():
            logits = model(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(12), choice.token_ids].sum().item()
        assert choice.cumulative_logprob == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("family", EVERY)
def test_a_chats_next_turn_is_served_from_the_cache(family):
    """Whether the answer comes back as it was, or the template rewrites it and what led to it."""
    model, _ = case(family)
    llm, first = harsh_llm(model, block_size=4, num_blocks=200), random_ids(41)
    answer = generate(llm, first, greedy(30)).token_ids
    kept, rewritten = first + answer + random_ids(6, 1), first[:-4] + random_ids(20, 2)
    results = assert_matches_hf(llm, model, [kept, rewritten], 8)
    assert results[0].num_cached_tokens == 68  # all the whole blocks of 70 computed tokens
    has_states = llm.engine.runner.layout.state_blocks
    assert results[1].num_cached_tokens == (32 if has_states else 36)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64, partial_rotary_factor=0.5)
OPTIONS = [
    ("qwen3_5_text", {"attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1}),
    ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 6}),
    ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    ("qwen3_5_text", {"hidden_act": "gelu"} | YARN),
    ("qwen3_5_text", rope("default", partial_rotary_factor=1.0)),
    ("qwen3_5_text", {"layer_types": ["full_attention"] * 4}),
    ("qwen3_5_moe_text", {"num_experts": 40, "num_experts_per_tok": 1}),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    ("lfm2", {"block_ffn_dim_multiplier": 1.5, "tie_word_embeddings": False, "norm_eps": 0.1}),
    ("lfm2_moe", {"norm_topk_prob": False, "routed_scaling_factor": 2.5}),
    ("lfm2_moe", {"use_expert_bias": False, "num_dense_layers": 0, "num_experts_per_tok": 7}),
    ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
    ("lfm3", {"attention_bias": True, "layer_types": ["conv", "sliding_attention"] * 2 + ["conv"]}),
    ("gemma4_text", {"attention_k_eq_v": False, "attention_bias": True, "rms_norm_eps": 0.1}),
    ("gemma4_text", {"enable_moe_block": False, "final_logit_softcapping": None}),
    ("gemma4_text", {"num_kv_shared_layers": 3, "sliding_window": 1000}),
    ("gemma4_text", {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
    ("gemma4_unified_text", {"num_kv_shared_layers": 2, "hidden_activation": "silu"}),
]


@pytest.mark.parametrize(("family", "options"), OPTIONS, ids=str)
def test_config_options(family, options, backend):
    model = tiny_model(family, **options)
    llm = harsh_llm(model, attention_backend=backend, num_blocks=1000)
    assert_matches_hf(llm, model, [random_ids(40), random_ids(3, seed=1)], 12)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_saved_bfloat16_checkpoint_gives_the_tokens_of_float32(family, tmp_path):
    tiny_model(family).to(torch.bfloat16).save_pretrained(tmp_path)
    assert_loads_as(tmp_path, load_reference(tmp_path))


@pytest.mark.parametrize("family", ["lfm2_moe", "qwen3_5_moe_text"])
def test_experts_saved_one_by_one_or_all_together(family, tmp_path):
    model = tiny_model(family, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    assert any(".experts.6." in name for name in load_file(tmp_path / "model.safetensors"))
    assert_loads_as(tmp_path, model)
    edit_config(tmp_path, num_experts=8)
    with pytest.raises(ValueError, match=r"gate.weight' is \(7, 72\); the config says \(8, 72\)"):
        LLM(tmp_path, skip_tokenizer_init=True)
    edit_config(tmp_path, num_experts=7)
    rename_weights(tmp_path, lambda name: name.replace(".experts.6.", ".experts.7."))
    with pytest.raises(ValueError, match=r"has no tensor '.*experts\.6\."):
        LLM(tmp_path, skip_tokenizer_init=True)

    save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("seed", range(6))
def test_gemma_4_with_experts_loads_in_int8(seed):
    """Rounding may change a token's experts, and unscaled attention magnifies it. The errors spread
    widely, so the typical one of many prompts is judged."""
    model = tiny_model("gemma4_text", initializer_range=0.05 + 0.01 * seed)
    prompts = [random_ids(3, 100 * seed + each) for each in range(100)]
    rounded, exact = (
        torch.cat([logits for _, logits in greedy_with_logits(llm, prompts, 1)])
        for llm in (harsh_llm(model, quantization="int8"), harsh_llm(model))
    )
    assert 1e-4 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.15


REFUSED = [
    ("lfm2", {"layer_types": ["conv"] * 3}, "no attention layer"),
    ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types"),
    ("lfm2_moe", {"num_experts_per_tok": 8}, "num_experts_per_tok"),
    ("lfm2_moe", {"layer_types": None}, "layer_types"),
    ("qwen3_5_text", {"linear_num_key_heads": 4}, "linear_num_value_heads"),
    ("qwen3_5_text", {"hidden_act": "mish"}, "hidden_act"),
    ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
    ("gemma4_text", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
    ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal"),
]


@pytest.mark.parametrize(("family", "options", "cause"), REFUSED, ids=str)
def test_what_cannot_run_is_refused_from_its_config(family, options, cause, tmp_path):
    case(family)[0].config.save_pretrained(tmp_path)  # and no weights
    edit_config(tmp_path, **options)
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path, skip_tokenizer_init=True)


def test_a_pool_without_room_for_two_states_is_refused_at_start():
    with pytest.raises(ValueError, match=r"too small to use.* needs 5\."):
        harsh_llm(case("qwen3_5_text")[0], num_blocks=4)


def test_a_draft_models_pool_without_room_for_its_states_is_refused_too():
    config = {"model": case("qwen3_5_text")[0]}
    with pytest.raises(ValueError, match=r"draft model: its states need .* its pool has 4"):
        harsh_llm(tiny_model("llama"), num_blocks=4, speculative_config=config)


def test_a_context_shorter_than_the_configs_is_stated_at_start(caplog):
    """As Phi-4-mini's is."""
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    model = tiny_model("llama", **rope("longrope", original_max_position_embeddings=64, **factors))
    with caplog.at_level(logging.WARNING, "minipaged"):
        harsh_llm(model)
    assert "The context is 64 tokens, not the config's 640: beyond it, 'longrope'" in caplog.text


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_moe_text"])
def test_verify(family, tmp_path):
    from typer.testing import CliRunner

    from minipaged.cli import app

    case(family)[0].save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    arguments = ["verify", str(tmp_path), "--prompt", "Paging is a way to", "--max-tokens", "8"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "Parity: 1 of 1 answers equal" in result.stdout


def test_graphs_are_kept_for_one_seat_though_the_padding_tokens_embedding_is_zero():
    model, _ = case("gemma4_text")
    assert not model.model.embed_tokens.weight[0].any()
    assert harsh_llm(model, max_num_seqs=1).engine.runner.replays
