"""The draft model and its own pool. A model that drafts for itself must never be wrong."""

import copy
import shutil

import pytest
import torch

from minipaged import LLM, SamplingParams, StructuredOutputsParams
from minipaged.parity import reference_greedy
from minipaged.speculation import draft_model
from minipaged.speculation.costs import PassTime
from support.harness import as_prompt, drain, generate, greedy, harsh_llm
from support.speculating import assert_accepted_and_rejected, speculating_llm
from support.tiny import VOCAB_SIZE, byte_tokenizer, random_ids, tiny_model

PROMPT = random_ids(30)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def similar(model):
    other = copy.deepcopy(model)
    other.lm_head.weight.data += 0.08 * torch.randn(
        other.lm_head.weight.shape, generator=torch.Generator().manual_seed(0)
    )
    return other


@pytest.fixture(autouse=True)
def confident(monkeypatch):
    """A random model is seldom sure of a token, and its drafts would be short."""
    monkeypatch.setattr(draft_model, "PRIORS", (0.9,) * 5)


def drafted_by(model, draft, **options):
    llm = speculating_llm(model, {"model": draft, "prompt_lookup_min": 32}, **options)
    llm.draft_model, llm.draft_chunks = llm.engine.speculator.proposers[-1], []
    run = llm.draft_model.runner.run

    def noting_run(chunks):
        llm.draft_chunks += [(chunk.start, chunk.end) for chunk in chunks]
        return run(chunks)

    llm.draft_model.runner.run = noting_run
    return llm


def drafted_by_itself(model, **options):
    return drafted_by(model, model, quantization="int8", **options)  # as a draft model is


def assert_never_wrong(llm):
    stats = llm.engine.stats()
    assert stats.accepted_tokens == stats.draft_tokens > 10
    assert stats.used_blocks == llm.draft_model.blocks.pool.num_used == 0


def test_hugging_faces_tokens(model, similar, backend):
    llm = drafted_by(model, similar, attention_backend=backend, block_size=4)
    assert (
        generate(llm, PROMPT, greedy(40)).token_ids == reference_greedy(model, PROMPT, 40).token_ids
    )
    assert_accepted_and_rejected(llm)


@pytest.mark.posix
def test_with_a_split_model(model, similar):
    with drafted_by(model, similar, tensor_parallel_size=2) as llm:
        answer = generate(llm, PROMPT, greedy(30))
        assert answer.token_ids == reference_greedy(model, PROMPT, 30).token_ids
        assert_accepted_and_rejected(llm)


def test_every_guess_is_the_draft_models_own_even_after_a_rejection(model, similar):
    llm = drafted_by(model, similar, attention_backend="reference", block_size=2)
    known = []
    llm.engine.listeners.append(lambda event: known.append(event.chunks[0].start + 1))
    whole = PROMPT + generate(llm, PROMPT, greedy(30)).token_ids
    assert_accepted_and_rejected(llm)
    for length, (draft,) in zip(known, llm.drafts, strict=True):
        assert not draft or draft == reference_greedy(similar, whole[:length], len(draft)).token_ids
    cached = [key.token_ids for key in llm.draft_model.blocks.cache._by_key]
    assert (
        len(cached) > 20
        and cached == list(zip(whole[::2], whole[1::2], strict=True))[: len(cached)]
    )


def test_it_draws_with_the_targets_random_numbers_penalties_and_masks(tiny_folder):
    words = StructuredOutputsParams(regex="([a-f]{3} ){9}")
    params = SamplingParams(
        n=2, seed=5, temperature=2, frequency_penalty=1, max_tokens=30, structured_outputs=words
    )
    llm, plain = drafted_by_itself(tiny_folder), harsh_llm(tiny_folder, quantization="int8")
    assert llm.generate("hi", params)[0].outputs == plain.generate("hi", params)[0].outputs
    assert_never_wrong(llm)


def test_a_prefix_hit_reads_no_draft_kv_that_was_not_written(model):
    llm, prompt = drafted_by_itself(model, block_size=4), random_ids(90)
    generate(llm, prompt, greedy(1))  # only the target computes the prompt
    assert llm.draft_chunks == []
    for found in (0, 88):
        llm.draft_chunks.clear()
        (result,) = llm.generate(as_prompt(prompt), greedy(20))
        assert result.num_cached_tokens == 88 and llm.draft_chunks[0] == (found, 91)
        assert_never_wrong(llm)
    llm.reset_prefix_cache()
    llm.draft_chunks.clear()
    generate(llm, prompt, greedy(20))
    assert llm.draft_chunks[0] == (0, 91)


def test_it_catches_up_within_the_token_budget_and_once_for_all_samples(model):
    llm = drafted_by_itself(model, block_size=4, max_num_batched_tokens=12)
    llm.generate(as_prompt(PROMPT), SamplingParams(n=3, seed=0, max_tokens=30))
    assert llm.draft_chunks[:2] == [(0, 12), (12, 24)]
    assert all(start >= 24 for start, _ in llm.draft_chunks[2:])
    assert_never_wrong(llm)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_through_forks_and_preemption(model, mode):
    params = SamplingParams(n=3, seed=0, max_tokens=30, logprobs=0)
    (expected,) = harsh_llm(model, quantization="int8").generate(as_prompt(PROMPT), params)
    llm = drafted_by_itself(model, block_size=4, num_blocks=20, preemption_mode=mode)
    assert llm.generate(as_prompt(PROMPT), params)[0].outputs == expected.outputs
    assert llm.engine.stats().preemptions > 0
    assert_never_wrong(llm)


def test_a_long_match_is_used_before_the_draft_model(model, similar):
    llm = drafted_by(model, similar)
    llm.engine.speculator.proposers[0].shortest = llm.engine.speculator.proposers[0].longest = 4
    generate(llm, [5] * 9, greedy(20, logit_bias={5: 99}))
    assert llm.engine.stats().accepted_tokens > 10 and llm.draft_chunks == []
    generate(llm, [4, 5], greedy(4, logit_bias={5: 99}))
    assert llm.draft_chunks


def test_one_that_is_always_wrong_is_seldom_run_but_is_tried_again(model):
    wrong = copy.deepcopy(model)
    wrong.lm_head.weight.data *= -1
    llm = drafted_by(model, wrong)
    llm.engine.speculator.pass_time = PassTime(1.0, 0.2)
    llm.draft_model.pass_time = PassTime(0.1, 0.02)
    llm.engine.add_request("a", as_prompt(PROMPT), greedy(300))
    for _ in range(100):
        llm.engine.step()
    llm.draft_chunks.clear()
    drain(llm.engine)
    assert 0 < len(llm.draft_chunks) < 30


def test_it_does_not_catch_up_on_a_long_prompt_for_a_short_answer(model):
    llm, prompt = drafted_by(model, model), random_ids(400)
    llm.draft_model.pass_time = PassTime(0.05, 0.02)  # the prompt costs as much as 8 target steps
    generate(llm, prompt, greedy(12))
    assert llm.draft_chunks == []
    generate(llm, prompt, greedy(40))
    assert llm.draft_chunks[0] == (0, 401)


def test_it_stops_at_the_end_of_its_own_context(model):
    llm = drafted_by(model, tiny_model("gpt2", n_positions=36))
    assert (
        generate(llm, PROMPT, greedy(20)).token_ids == reference_greedy(model, PROMPT, 20).token_ids
    )
    assert max(end for _, end in llm.draft_chunks) == 36


def test_its_cache_is_counted_in_the_pools_size(model):
    options = {"num_blocks": None, "kv_cache_memory_bytes": 600_000}
    alone, llm = harsh_llm(model, **options).engine.stats(), drafted_by(model, model, **options)
    stats, pools = llm.engine.stats(), [llm.engine.runner, llm.draft_model.runner]
    allocated = sum(array.nbytes for each in pools for cache in each.caches for array in cache)
    assert allocated == stats.num_blocks * stats.bytes_per_block > 600_000 - stats.bytes_per_block
    assert allocated <= 600_000 and stats.num_blocks < alone.num_blocks
    llm.close()
    assert pools[1].caches == [] and not hasattr(pools[1], "model")


def save(folder, vocab_size=VOCAB_SIZE):
    tiny_model("llama", vocab_size=vocab_size).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("vocab_size", [258, 300])
def test_the_same_tokens_with_other_padding_are_one_vocabulary(tiny_folder, tmp_path, vocab_size):
    llm = drafted_by(tiny_folder, save(tmp_path, vocab_size))
    prompt, params = [262, 3, 260], greedy(20, logit_bias={262: 3, 7: 3})
    assert generate(llm, prompt, params) == generate(harsh_llm(tiny_folder), prompt, params)
    assert llm.engine.stats().draft_tokens > 0


def test_another_vocabulary_is_refused_by_name(tiny_folder, tmp_path):
    path = save(tmp_path / "other") / "tokenizer.json"
    swapped = path.read_text("utf-8").replace('"a":', '"@@":').replace('"b":', '"a":')
    path.write_text(swapped.replace('"@@":', '"b":'), "utf-8")
    with pytest.raises(ValueError, match=r"other' has another vocabulary: its token 66 is 'b'"):
        LLM(tiny_folder, speculative_config={"model": path.parent})

    tiny_model("llama", vocab_size=300).save_pretrained(tmp_path / "bare")
    with pytest.raises(ValueError, match=r"bare' has another vocabulary: it has 300 tokens"):
        LLM(tiny_folder, speculative_config={"model": str(tmp_path / "bare")})
    shutil.rmtree(tmp_path / "bare")
    with pytest.raises(ValueError, match=r"Cannot use the draft model: .*bare"):
        LLM(tiny_folder, speculative_config={"model": str(tmp_path / "bare")})
