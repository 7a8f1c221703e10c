"""What only a real GPU can show. `make gpu-check` runs these with the tests marked `triton`."""

import warnings

import pytest
import torch

from minipaged import LLM, SamplingParams
from minipaged.parity import reference_greedy
from support.harness import as_prompt, assert_matches_hf, greedy, greedy_with_logits, harsh_llm
from support.tiny import random_ids, tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_float32_parity_with_graphs_and_without(enforce_eager):
    model = tiny_model("llama")
    llm = harsh_llm(model, device="cuda", enforce_eager=enforce_eager, num_blocks=128)
    assert bool(llm.engine.runner.replays) != enforce_eager
    assert_matches_hf(llm, model, [random_ids(length, seed=length) for length in (570, 3, 40)], 30)


def test_the_reference_back_end_on_the_gpu():
    model = tiny_model("mistral")
    llm = harsh_llm(model, device="cuda", attention_backend="reference")
    assert_matches_hf(llm, model, [random_ids(30), random_ids(4, seed=1)], 12)


def test_bfloat16_keeps_logits_close():
    model = tiny_model("llama", initializer_range=0.1)
    llm = harsh_llm(model, device="cuda", dtype="bfloat16")
    ((_, logits),) = greedy_with_logits(llm, [random_ids(30)], 1)
    expected = reference_greedy(model, random_ids(30), 1).logits
    assert (logits - expected).abs().max() / expected.abs().max() < 0.05


def test_steps_that_sample_nothing_do_not_overwrite_each_others_input():
    model = tiny_model("llama")
    llm = harsh_llm(model, device="cuda", max_num_batched_tokens=2)
    torch.cuda._sleep(10**9)  # the host now runs many steps ahead of the GPU
    assert_matches_hf(llm, model, [random_ids(200)], 8)


def test_a_step_synchronises_once():
    engine = harsh_llm(tiny_model("llama"), device="cuda").engine
    sampled = SamplingParams(top_p=0.9, repetition_penalty=1.1, presence_penalty=1, min_tokens=5)
    for index, params in enumerate([greedy(9), sampled, greedy(9, logit_bias={3: 1})]):
        engine.add_request(str(index), as_prompt(random_ids(20, index)), params)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for _ in range(3):  # the prompts, then two replays
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                engine.step()
            assert sum("called a synchronizing" in str(each.message) for each in caught) == 1
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_pool_fills_its_share_of_the_gpu():
    model = tiny_model("llama", max_position_embeddings=2**20)
    share = 0.3 * torch.cuda.mem_get_info()[1]
    with LLM(model, skip_tokenizer_init=True, gpu_memory_utilization=0.3) as llm:
        stats = llm.engine.stats()
    assert share - 2**30 < stats.num_blocks * stats.bytes_per_block < share
