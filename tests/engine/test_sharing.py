"""Samples and beams on shared blocks, and both ways of preempting them."""

import functools
import itertools

import pytest
import torch

from minipaged import BeamSearchParams, SamplingParams
from minipaged.parity import load_reference, reference_beams, reference_greedy
from support.harness import as_prompt, assert_matches_hf, drain, greedy, harsh_llm
from support.tiny import random_ids, tiny_model

MODES = ["recompute", "swap"]
each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def samples(llm, prompts, **options):
    params = SamplingParams(**{"n": 3, "seed": 7, "max_tokens": 14} | options)
    results = llm.generate([as_prompt(prompt) for prompt in prompts], params, use_tqdm=False)
    assert llm.engine.stats().used_blocks == 0
    return [[output.token_ids for output in result.outputs] for result in results]


def test_four_samples_compute_and_hold_their_prompt_once(model):
    llm = harsh_llm(model, enable_prefix_caching=False)
    (answers,) = samples(llm, [random_ids(256)], n=4, max_tokens=10)
    assert len(set(map(tuple, answers))) == 4
    assert llm.steps[:2] == [[(0, 256)], [(256, 257)] * 4]
    assert (llm.engine.stats().peak_used_blocks, llm.engine.stats().copies) == (16 + 4, 0)


def test_a_shared_partial_block_is_copied_by_all_but_its_last_writer(model, backend):
    llm = harsh_llm(model, attention_backend=backend)
    prompt = random_ids(21)
    params = SamplingParams(n=3, seed=1, max_tokens=8, logprobs=0)
    (result,) = llm.generate(as_prompt(prompt), params)
    assert (llm.engine.stats().peak_used_blocks, llm.engine.stats().copies) == (1 + 3, 2)
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    for output in result.outputs:  # had one written into another's block, these would be off
        with torch.no_grad():
            logits = model(torch.tensor([prompt + output.token_ids])).logits[0, 20:-1]
        expected = logits.log_softmax(-1)[range(8), output.token_ids].sum().item()
        assert output.cumulative_logprob == pytest.approx(expected, abs=1e-3)


def test_each_choice_draws_and_ends_by_itself(model):
    llm = harsh_llm(model)
    (free,) = samples(llm, [random_ids(9)], seed=8, temperature=3)
    assert len({answer[0] for answer in free}) == 3
    assert samples(llm, [random_ids(9)], seed=8, temperature=3, n=1) == [free[:1]]

    params = SamplingParams(n=3, seed=8, temperature=3, max_tokens=14, stop_token_ids=free[0][:1])
    (result,) = llm.generate(as_prompt(random_ids(9)), params)
    assert [output.token_ids for output in result.outputs] == [free[0][:1], *free[1:]]
    assert [(o.index, o.finish_reason) for o in result.outputs] == [
        (0, "stop"),
        (1, "length"),
        (2, "length"),
    ]


def test_samples_follow_hugging_faces_filtered_distribution(model):
    prompt, filters = random_ids(5), {"temperature": 1.5, "top_k": 12, "top_p": 0.8}
    scored = {"output_scores": True, "return_dict_in_generate": True, "max_new_tokens": 1}
    reference = model.generate(torch.tensor([prompt]), do_sample=True, **scored, **filters)
    expected = 4000 * reference.scores[0][0].softmax(-1)
    (answers,) = samples(harsh_llm(model), [prompt], n=4000, max_tokens=1, **filters)
    counts = torch.bincount(torch.tensor(answers)[:, 0], minlength=len(expected))
    assert (counts > 0).tolist() == (expected > 0).tolist() and 3 < (counts > 0).sum() < 12
    chi_square = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    assert chi_square < 29.6  # exceeded once in a thousand, with 10 degrees of freedom


@each_mode
@pytest.mark.parametrize("caching", [True, False])
def test_the_same_samples_alone_in_a_batch_and_preempted(model, mode, caching):
    prompts = [random_ids(length, seed=length) for length in (9, 14, 3)]
    alone = [samples(harsh_llm(model), [prompt])[0] for prompt in prompts]
    assert samples(harsh_llm(model), prompts) == alone
    options = {"preemption_mode": mode, "enable_prefix_caching": caching}
    tight = harsh_llm(model, block_size=4, num_blocks=10, max_num_batched_tokens=7, **options)
    assert samples(tight, prompts) == alone
    stats = tight.engine.stats()
    assert stats.preemptions > 3 and (stats.swaps > 3) == (mode == "swap")


def test_more_samples_than_fit_in_a_step_or_in_the_pool(model):
    expected = samples(harsh_llm(model), [random_ids(6)], n=9, max_tokens=6)
    llm = harsh_llm(model, block_size=4, num_blocks=3, max_num_seqs=2)
    assert samples(llm, [random_ids(6)], n=9, max_tokens=6) == expected
    assert max(map(len, llm.steps)) == 2 and llm.engine.stats().preemptions


def test_swapping_computes_no_token_twice(model, backend):
    options = {"attention_backend": backend, "enable_prefix_caching": False}
    llm = harsh_llm(model, block_size=4, num_blocks=9, preemption_mode="swap", **options)
    assert_matches_hf(llm, model, [random_ids(10, seed) for seed in range(3)], 20)
    assert llm.engine.stats().swaps == llm.engine.stats().preemptions > 1
    assert sum(end - start for step in llm.steps for start, end in step) == 3 * (10 + 19)
    assert llm.engine.scheduler.blocks.host.num_used == 0


def test_a_full_host_pool_falls_back_to_recompute(model):
    block_bytes = harsh_llm(model, block_size=4).engine.stats().bytes_per_block
    swap = {"preemption_mode": "swap", "swap_space": 4 * block_bytes / 2**30}
    llm = harsh_llm(model, block_size=4, num_blocks=9, **swap)
    assert_matches_hf(llm, model, [random_ids(10, seed) for seed in range(3)], 20)
    assert 0 < llm.engine.stats().swaps < llm.engine.stats().preemptions
    assert llm.engine.scheduler.blocks.host.peak_used <= 4


def test_an_abort_frees_every_choice_even_before_the_fork(model):
    engine = harsh_llm(model, block_size=4, num_blocks=5, preemption_mode="swap").engine
    for steps in (0, 1, 6):
        engine.add_request("a", as_prompt(random_ids(7)), SamplingParams(n=4, max_tokens=12))
        for _ in range(steps):
            engine.step()
        swapped = engine.scheduler.blocks.host.num_used
        engine.abort_request("a")
        assert drain(engine) == {}
        assert engine.stats().used_blocks == engine.scheduler.blocks.host.num_used == 0
    assert swapped


@functools.cache
def beam_case(kind):
    """A model whose end tokens turn up early in some beams."""
    if kind == "gpt2":
        model = load_reference("distilbert/distilgpt2")
        model.generation_config.eos_token_id = [13, 198]  # a full stop and a newline
        # "The history of the printing press", and "Cats are"
        return model, [[464, 2106, 286, 262, 13570, 1803], [34, 1381, 389]]
    model = tiny_model(kind)
    prompts = [random_ids(length, seed=length) for length in (9, 2, 30)]
    answers = [reference_greedy(model, prompt, 6).token_ids for prompt in prompts]
    ends = [answers[0][2], answers[1][4], answers[2][1]]
    model.generation_config.eos_token_id = ends if kind == "llama" else ends[0]
    return model, prompts


def search(llm, prompts, width, max_tokens, **options):
    params = BeamSearchParams(beam_width=width, max_tokens=max_tokens, **options)
    results = llm.beam_search([as_prompt(prompt) for prompt in prompts], params)
    assert llm.engine.stats().used_blocks == 0
    return [[sequence.tokens for sequence in result.sequences] for result in results]


EVERY_SEARCH = list(itertools.product([2, 4, 6], [1.0, 0.0, 2.0]))  # widths and length penalties


@pytest.mark.parametrize(
    ("kind", "searches"),
    [
        ("llama", EVERY_SEARCH),
        ("qwen2", EVERY_SEARCH),
        pytest.param("gpt2", [(4, 1.0)], marks=pytest.mark.hub),
        pytest.param("gpt2", EVERY_SEARCH, marks=[pytest.mark.hub, pytest.mark.exhaustive]),
    ],
)
def test_beams_equal_hugging_faces(kind, searches):
    model, prompts = beam_case(kind)
    fits_one = {"block_size": 4, "num_blocks": (max(map(len, prompts)) + 12) // 4 + 2}
    roomy = harsh_llm(model, block_size=4, num_blocks=256)
    tight = [harsh_llm(model, preemption_mode=mode, **fits_one) for mode in MODES]
    lengths = set()
    for width, penalty in searches:
        expected = [reference_beams(model, p, width, 12, length_penalty=penalty) for p in prompts]
        lengths |= {len(beam) - len(prompts[0]) for beam in expected[0]}
        for llm in [roomy, *tight] if penalty == 1 else [roomy]:
            assert search(llm, prompts, width, 12, length_penalty=penalty) == expected
    assert len(lengths) > 1, "some beams must end early"
    assert roomy.engine.stats().preemptions == 0 < roomy.engine.stats().copies
    assert tight[0].engine.stats().preemptions and tight[1].engine.stats().swaps


def test_the_length_penalty_counts_new_tokens_only():
    model, _ = beam_case("llama")
    llm, prompts = harsh_llm(model), [random_ids(200, seed) for seed in range(3)]
    found = []
    for penalty in (-1.0, 1.5):
        found.append([reference_beams(model, p, 4, 24, length_penalty=penalty) for p in prompts])
        assert search(llm, prompts, 4, 24, length_penalty=penalty) == found[-1]
    assert found[0] != found[1]


@each_mode
@pytest.mark.parametrize("limit", [{"max_num_seqs": 1}, {"max_num_batched_tokens": 3}, {}])
def test_beams_that_fit_only_one_at_a_time_finish(model, mode, limit):
    llm = harsh_llm(model, block_size=4, num_blocks=4, preemption_mode=mode, **limit)
    prompt = random_ids(6)
    assert search(llm, [prompt], 5, 99) == [reference_beams(model, prompt, 5, 10)]
    assert llm.engine.stats().preemptions


def test_beams_share_their_past_and_dead_ones_free_their_blocks(model):
    llm = harsh_llm(model, block_size=4, num_blocks=256, enable_prefix_caching=False)
    live = []
    llm.engine.listeners.append(lambda event: live.append(len(event.chunks)))
    search(llm, [random_ids(32), random_ids(32, seed=1)], 4, 32)
    assert live == [2] + [8] * 31
    assert llm.engine.stats().peak_used_blocks < 2 * (8 + 4 * 8) * 0.75


def test_a_beam_has_text_and_a_log_probability(tiny_folder):
    llm = harsh_llm(tiny_folder)
    (best,) = llm.beam_search("Hi", BeamSearchParams(beam_width=1, max_tokens=5))[0].sequences
    (output,) = llm.generate("Hi", greedy(5, logprobs=0))[0].outputs
    assert (best.tokens[3:], best.text) == (output.token_ids, "Hi" + output.text)
    assert best.cum_logprob == pytest.approx(output.cumulative_logprob, abs=1e-4)
    assert best.finish_reason == "length"


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda llm: BeamSearchParams(beam_width=0), "beam_width"),
        (lambda llm: BeamSearchParams(length_penalty=float("nan")), "length_penalty"),
        (lambda llm: BeamSearchParams(width=2), "no option"),
        (lambda llm: SamplingParams(n=10**9), "n must be"),
        (lambda llm: llm.beam_search("a", SamplingParams()), "BeamSearchParams"),
        (lambda llm: llm.beam_search(["a", "b" * 2000], BeamSearchParams()), r"prompts\[1\]"),
        (lambda llm: llm.stream("a", SamplingParams(n=2)), "one answer"),
    ],
)
def test_bad_groups_are_refused_at_once(tiny_folder, call, problem):
    llm = harsh_llm(tiny_folder)
    with pytest.raises(ValueError, match=problem):
        call(llm)
    assert not llm.engine.has_unfinished_requests()


@pytest.mark.parametrize(
    ("options", "problem"),
    [({"swap_space": 1}, "'swap'"), ({"swap_space": 1e6, "preemption_mode": "swap"}, "not fit")],
)
def test_a_bad_swap_space(model, options, problem):
    with pytest.raises(ValueError, match=problem):
        harsh_llm(model, **options)
