"""Windows and states in one pool: what they hold, what they cache, and the faults of others."""

import functools
import gc

import pytest
import torch
from transformers import AutoConfig

from minipaged.bench.shapes import SHAPES
from minipaged.memory.layout import Layout, held_blocks
from minipaged.models.families import FAMILIES
from minipaged.runner.placement import place_layers
from support.harness import (
    as_prompt,
    assert_matches_hf,
    drain,
    generate,
    greedy,
    greedy_with_logits,
    harsh_llm,
)
from support.kernel_checks import fill_with_nan
from support.speculating import scripted_llm
from support.tiny import random_ids, tiny_model

model_of = functools.cache(tiny_model)
WITH_STATES = ["lfm3", "qwen3_5_text"]


def start(family, **options):
    return harsh_llm(model_of(family), **{"block_size": 4, "num_blocks": 200} | options)


def logits_of(llm, prompt, max_tokens=6):
    ((result, logits),) = greedy_with_logits(llm, [prompt], max_tokens)
    return result.num_cached_tokens, logits


def assert_hit(llm, family, prompt, num_cached):
    """It has the bits that it would have without a cache."""
    found, logits = logits_of(llm, prompt)
    assert found == num_cached
    assert torch.equal(logits, logits_of(start(family, enable_prefix_caching=False), prompt)[1])


def placement_of(name, max_model_len):
    config = AutoConfig.for_model(**SHAPES[name])
    shape = FAMILIES[config.model_type].model.read_shape(config)
    return place_layers(shape, torch.float32, 16, max_model_len, token_budget=512)


def test_gemma_4_e4b_holds_little_more_than_its_layers_need():
    layout, block_bytes, _ = placement_of("Gemma-4-E4B-attention", 131072)
    # 24 of its 42 layers store K/V: 4 with heads of 512, and 20 with a window and heads of 256.
    needed = 2 * 2 * 4 * (4 * 512 * 32_000 + 20 * 256 * 512)
    assert needed < layout.blocks_needed(32_000) * block_bytes < 1.05 * needed
    assert layout.windows == (None,) * 2 + (512,) * 5


def test_qwen_3_5s_state_is_paged_over_many_blocks():
    layout, block_bytes, _ = placement_of("Qwen3.5-0.8B", 8192)
    assert block_bytes == 6 * 2 * 2 * 256 * 16 * 4
    state_bytes = 18 * 4 * (16 * 128 * 128 + 3 * 3 * 2048)
    assert layout.state_blocks == -(-state_bytes // block_bytes) == 52
    assert layout.blocks_needed(33) == 3 + 2 * 52


def test_a_window_that_no_sequence_outgrows_costs_nothing():
    assert start("mistral", max_model_len=8).engine.runner.layout == Layout(4)
    assert start("mistral", max_model_len=9).engine.runner.layout.windows == (8,)


def test_a_sequence_may_be_longer_than_the_pool_if_every_layer_has_a_window():
    llm = start("mistral", num_blocks=5, max_num_batched_tokens=7)
    assert_matches_hf(llm, model_of("mistral"), [random_ids(300)], 40)
    assert llm.engine.stats().peak_used_blocks == 5 and llm.engine.stats().preemptions == 0


def test_what_a_window_has_outgrown_is_not_kept_as_cache_either():
    llm = start("mistral", max_num_batched_tokens=8)
    generate(llm, random_ids(400), greedy(100))
    assert llm.engine.scheduler.blocks.pool.num_touched < 16  # of the 125 that it went through


@pytest.mark.parametrize("family", ["mistral", "gemma4_text"])
def test_a_request_outgrows_its_window_and_ends_and_another_has_its_prefix(family):
    llm, prompt = start(family, max_num_batched_tokens=8), random_ids(90)
    generate(llm, prompt, greedy(30))
    blocks = llm.engine.scheduler.blocks
    for block in blocks.pool._empty:
        fill_with_nan(llm.engine.runner.mover.pools[0][block])
    assert_hit(llm, family, prompt[:41] + random_ids(30, 1), 0)  # those blocks were given back
    assert_hit(llm, family, prompt[:41] + random_ids(30, 2), 40)  # two prompts parted there
    assert_hit(llm, family, prompt[:78] + random_ids(9, 3), 76)  # near the first prompt's end


@pytest.mark.parametrize("family", WITH_STATES)
def test_a_first_chunk_of_one_token_starts_from_zeros_in_a_reused_state(family):
    llm, prompt = start(family, enable_prefix_caching=False, max_num_batched_tokens=1), [5, 6, 7]
    generate(llm, random_ids(20), greedy(4))
    touched = llm.engine.scheduler.blocks.pool.num_touched
    assert_hit(llm, family, prompt, 0)
    assert llm.engine.scheduler.blocks.pool.num_touched == touched


@pytest.mark.parametrize("family", WITH_STATES)
def test_a_hit_and_then_a_chunk_shorter_than_the_convolution_leave_the_snapshot_alone(family):
    llm, prompt = start(family), random_ids(32)
    generate(llm, prompt, greedy(1))
    for last in (1, 2, 3):
        assert_hit(llm, family, [*prompt[:24], last], 24)


@pytest.mark.parametrize("family", WITH_STATES)
def test_chunks_that_end_in_mid_block_leave_no_snapshot_there(family):
    llm, common = start(family, max_num_batched_tokens=7), random_ids(22)
    for seed in (1, 2):  # their chunks end at 7, 14 and 21, and they part at 22
        assert_hit(llm, family, common + random_ids(25, seed), 0)
    assert_hit(llm, family, common + random_ids(25, 3), 20)
    assert_hit(llm, family, common[:19] + random_ids(25, 4), 0)


@pytest.mark.parametrize("family", WITH_STATES)
def test_accepted_drafts_and_then_steps_with_none(family):
    prompt = random_ids(9)
    expected = generate(start(family), prompt, greedy(16)).token_ids
    guesses = [*expected[:4], expected[4] + 1, 0, 0]  # then the proposer has no more

    def guessed(choice):
        return guesses if choice.num_generated == 1 else []

    llm = scripted_llm(model_of(family), guessed, block_size=4, num_blocks=200)
    assert generate(llm, prompt, greedy(16)).token_ids == expected
    assert llm.drafts[1:3] == [[guesses[1:]], [[]]] and llm.steps[2] == [(13, 14)]


@pytest.mark.parametrize("family", WITH_STATES)
def test_a_step_that_fails_after_its_pass_can_be_repeated(family):
    llm, prompt, calls = start(family), random_ids(21), []
    expected = generate(start(family), prompt, greedy(8)).token_ids
    logits = llm.engine.runner.logits

    def fail_every_other_time(*arguments):
        calls.append(None)
        if len(calls) % 2:
            raise MemoryError
        return logits(*arguments)

    llm.engine.runner.logits = fail_every_other_time
    llm.engine.add_request("a", as_prompt(prompt), greedy(8))
    for _ in range(8):
        with pytest.raises(MemoryError):
            llm.engine.step()
        (output,) = llm.engine.step()
    assert output.outputs[0].token_ids == expected and llm.engine.stats().used_blocks == 0


@pytest.mark.parametrize("family", [*WITH_STATES, "mistral"])
def test_a_prefix_that_arrives_many_times_at_once_is_computed_twice_at_most(family):
    llm, common = start(family, max_num_batched_tokens=32, num_blocks=400), random_ids(100)
    prompts = [common + random_ids(40, seed) for seed in range(1, 7)]
    results = assert_matches_hf(llm, model_of(family), prompts, 4)
    assert [result.num_cached_tokens for result in results[2:]] == [100] * 4


def test_a_long_answer_keeps_two_states_and_two_snapshots():
    llm = start("qwen3_5_text")
    blocks, held = llm.engine.scheduler.blocks, []
    state_blocks = blocks.layout.state_blocks
    llm.engine.listeners.append(lambda e: held.append(held_blocks(e.chunks[0].sequence)))
    generate(llm, random_ids(21), greedy(100))
    assert len(held[-1]) == 30 + state_blocks  # between steps, one state
    assert llm.engine.stats().peak_used_blocks <= 30 + 2 * state_blocks + 1
    assert blocks.pool.num_idle == 30 + 2 * state_blocks  # near the prompt's end, and the last


def test_evicting_one_block_of_a_snapshot_frees_them_all():
    llm, prompt = start("qwen3_5_text", num_blocks=40), random_ids(21)
    generate(llm, prompt, greedy(1))
    blocks = llm.engine.scheduler.blocks
    size, idle = blocks.layout.state_blocks, blocks.pool.num_idle
    assert idle == 5 + size
    while blocks.pool.num_idle == idle:
        blocks._allocate()
    assert blocks.pool.num_idle == 5


@pytest.mark.parametrize("family", [*WITH_STATES, "mistral"])
def test_a_salt_and_a_reset_hide_a_prefix_and_its_tree_does_not_grow_for_ever(family):
    llm, prompt = start(family, num_blocks=60), random_ids(30)

    def hit(salt):
        llm.engine.add_request("a", as_prompt(prompt) | {"cache_salt": salt}, greedy(2))
        return drain(llm.engine)["a"].num_cached_tokens > 0

    assert [hit("x"), hit("x"), hit("y")] == [False, True, False]
    llm.reset_prefix_cache()
    assert not hit("x")
    for seed in range(100):
        generate(llm, random_ids(30, seed), greedy(1))
    gc.collect()
    assert len(llm.engine.scheduler.blocks.cache._by_key) < 100  # of 700
