import math
from collections import Counter

import pytest
import torch
import transformers

from minipaged import SamplingParams
from minipaged.parity import reference_greedy
from support.harness import as_prompt, drain, generate, greedy, greedy_with_logits, harsh_llm
from support.tiny import VOCAB_SIZE, random_ids, tiny_model

PROMPT = random_ids(10)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture
def llm(model, backend):
    return harsh_llm(model, attention_backend=backend)


def fixed_logits(logits):
    row = torch.full((1, VOCAB_SIZE), -math.inf)
    row[0, : len(logits)] = logits
    return lambda input_ids, scores: row


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-40},
        {"top_p": 1e-9},
        {"top_p": 1e-300},
        {"top_k": 1, "temperature": 1e30},
        {"min_p": 1},
    ],
    ids=str,
)
def test_extreme_settings_are_greedy(llm, model, options):
    expected = reference_greedy(model, PROMPT, 16).token_ids
    assert generate(llm, PROMPT, SamplingParams(**options)).token_ids == expected


def test_huge_top_k_and_seeds_work(llm):
    def tokens(**options):
        return generate(llm, PROMPT, SamplingParams(**options)).token_ids

    assert tokens(seed=2**70, top_k=2**31) == tokens(seed=2**70, top_k=-1) == tokens(seed=2**70)
    assert tokens(seed=2**70) != tokens(seed=0) != tokens(seed=-(2**70))


def test_top_k_comes_before_top_p(llm):
    logits = fixed_logits(torch.tensor([0.5, 0.3, 0.2]).log())
    params = SamplingParams(top_k=2, top_p=0.6, seed=0, max_tokens=60, logits_processors=[logits])
    assert set(generate(llm, PROMPT, params).token_ids) == {0}
    params.top_k = 0
    assert set(generate(llm, PROMPT, params).token_ids) == {0, 1}


@pytest.mark.parametrize(
    ("options", "warper"),
    [
        ({"top_k": 6}, transformers.TopKLogitsWarper(6)),
        ({"top_p": 0.8}, transformers.TopPLogitsWarper(0.8)),
        ({"min_p": 0.15}, transformers.MinPLogitsWarper(0.15)),
    ],
    ids=["top_k", "top_p", "min_p"],
)
def test_frequencies_follow_the_distribution_of_transformers(llm, options, warper):
    logits = torch.randn(20, generator=torch.Generator().manual_seed(0))
    expected = warper(None, logits[None] / 0.8).softmax(-1)[0]
    common = {"temperature": 0.8, "max_tokens": 50, "logits_processors": [fixed_logits(logits)]}
    params = [SamplingParams(seed=seed, **common, **options) for seed in range(40)]
    results = llm.generate([as_prompt([1])] * 40, params, use_tqdm=False)
    counts = Counter(token for result in results for token in result.outputs[0].token_ids)
    assert set(counts) == set(expected.nonzero()[:, 0].tolist())
    for token, count in counts.items():
        mean = 2000 * float(expected[token])
        assert abs(count - mean) < 4 * math.sqrt(mean)


def test_the_engine_seed_repeats_a_run_but_not_a_request(model):
    def run(seed):
        results = harsh_llm(model, seed=seed).generate([as_prompt(PROMPT)] * 2, SamplingParams())
        return [result.outputs[0].token_ids for result in results]

    first, second = run(1)
    assert first != second
    assert run(2) != [first, second] == run(1)


def test_transformers_own_processors_and_options_agree(llm, model):
    plain = reference_greedy(model, PROMPT, 30).token_ids
    prompt = PROMPT + plain[:6] + PROMPT[-3:]
    bias = {plain[0]: -3.0, 7: 6.0}
    cases = [
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        (
            {"logit_bias": bias, "repetition_penalty": 1.3},
            {"sequence_bias": [[[t], b] for t, b in bias.items()], "repetition_penalty": 1.3},
        ),
        (
            {"logits_processors": [transformers.NoRepeatNGramLogitsProcessor(1)]},
            {"no_repeat_ngram_size": 1},
        ),
    ]
    for ours, theirs in cases:
        expected = reference_greedy(model, prompt, 60, **theirs).token_ids
        assert expected != reference_greedy(model, prompt, 60).token_ids
        assert generate(llm, prompt, greedy(60, **ours)).token_ids == expected


def test_presence_and_frequency_penalties_count_only_the_output(llm, model):
    options = {"presence_penalty": 0.5, "frequency_penalty": -2}
    ((result, logits),) = greedy_with_logits(llm, [PROMPT], 40, **options)
    tokens = result.outputs[0].token_ids
    counts = torch.bincount(torch.tensor(tokens[:-1]), minlength=VOCAB_SIZE)
    assert counts.max() > 1
    raw = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -1]
    torch.testing.assert_close(logits[-1], raw - 0.5 * (counts > 0) + 2 * counts, atol=1e-3, rtol=0)


def test_end_tokens_stop_tokens_and_min_tokens(model):
    plain = reference_greedy(model, PROMPT, 12).token_ids
    ending = tiny_model("llama", eos_token_id=plain[3])
    llm = harsh_llm(ending)

    def run(**options):
        output = generate(llm, PROMPT, greedy(12, **options))
        return output.token_ids, output.finish_reason, output.stop_reason

    assert run() == run(min_tokens=3) == (plain[:4], "stop", None)
    assert run(ignore_eos=True) == (plain, "length", None)
    assert run(ignore_eos=True, stop_token_ids=[plain[5]]) == (plain[:6], "stop", plain[5])
    assert run(min_tokens=4)[0] == reference_greedy(ending, PROMPT, 12, min_new_tokens=4).token_ids
    assert run(logit_bias={plain[0]: -math.inf})[0][0] != plain[0]


def test_logprobs_are_the_models_own_through_chunks_hits_and_preemption(model, backend):
    llm = harsh_llm(model, attention_backend=backend, num_blocks=14, max_num_batched_tokens=90)
    prompt = random_ids(100)
    params = SamplingParams(
        temperature=3, repetition_penalty=2, seed=0, max_tokens=20, logprobs=2, prompt_logprobs=3
    )
    for result in llm.generate([as_prompt(prompt)] * 2, params, use_tqdm=False):
        output = result.outputs[0]
        tokens = prompt + output.token_ids
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1).detach()
        first, *entries = result.prompt_logprobs + output.logprobs
        assert first is None
        for i, (entry, token, row) in enumerate(
            zip(entries, tokens[1:], expected[:-1], strict=True)
        ):
            assert set(entry) == {token, *row.topk(3 if i < 99 else 2).indices.tolist()}
            for each, logprob in entry.items():
                assert logprob.logprob == pytest.approx(float(row[each]), abs=1e-3)
                assert logprob.rank == (row > row[each]).sum() + 1
        total = float(expected[range(99, 119), output.token_ids].sum())
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-2)
    assert llm.engine.stats().preemptions > 0


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda ids, scores: scores * math.nan, "NaN"),
        (lambda ids, scores: scores - math.inf, "ruled out"),
        (lambda ids, scores: None, "must return"),
    ],
)
def test_unusable_logits_fail_one_request(llm, model, processor, message):
    llm.engine.add_request("bad", as_prompt(PROMPT), SamplingParams(logits_processors=[processor]))
    llm.engine.add_request("good", as_prompt(PROMPT), greedy(5))
    bad, good = (result.outputs[0] for result in drain(llm.engine).values())
    assert bad.finish_reason == "error" and message in bad.stop_reason
    assert good.token_ids == reference_greedy(model, PROMPT, 5).token_ids


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (math.nan, math.inf, -1, "1", None, 10**400)],
        *[("top_p", value) for value in (0, 1.1, math.nan)],
        *[("max_tokens", value) for value in (0, 1.5, True)],
        *[("stop", value) for value in ("", [""], [1], 5)],
        *[("logit_bias", value) for value in ({-1: 1}, {1: math.nan}, {"1": 1}, [1])],
        ("n", 0),
        ("max_new_tokens", 5),
        ("top_k", -2),
        ("min_p", 2),
        ("seed", 0.5),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("min_tokens", 17),
        ("logprobs", -1),
        ("stop_token_ids", [-1]),
        ("ignore_eos", "no"),
        ("logits_processors", [5]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_values_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})
