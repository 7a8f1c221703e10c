"""Speculation changes no token, text or log-probability, and no other request's blocks."""

import random
from itertools import count
from types import SimpleNamespace

import pytest

from minipaged import BeamSearchParams, SamplingParams, StructuredOutputsParams
from minipaged.config import DEFAULT_MODEL
from minipaged.parity import load_reference, reference_greedy
from minipaged.sampling import constraint
from minipaged.sequence import Sequence
from minipaged.speculation.costs import PassTime, measure_pass_time
from minipaged.speculation.draft import Draft, Guess
from minipaged.speculation.ngram import NgramIndex, NgramProposer
from support.harness import (
    CHEAPER_FORMATS,
    TRITON_DEVICE,
    as_prompt,
    drain,
    generate,
    greedy,
    harsh_llm,
)
from support.speculating import (
    Scripted,
    answers_in,
    assert_accepted_and_rejected,
    scripted_llm,
    speculating_llm,
)
from support.tiny import FAMILIES, random_ids, tiny_model

PROMPT = random_ids(13)
TEXTS = ["one two one two one", "three, three, three", "君達は君達は"]
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}, "tags": {"enum": [[1, 2], [3]]}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
LETTERS = dict.fromkeys(range(66, 72), 9)  # a to f, so that strings recur
SETTINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01},
    "repetition": {"temperature": 0, "repetition_penalty": 3, "logit_bias": LETTERS},
    "frequency": {"presence_penalty": 1, "frequency_penalty": 2, "logit_bias": LETTERS},
    "stop strings": {"stop": ["ab", "cd", "ee"], "min_tokens": 7, "logit_bias": LETTERS},
    "min_tokens": {"stop_token_ids": [66, 67], "min_tokens": 9, "logit_bias": LETTERS},
    "n": {"n": 3, "prompt_logprobs": 1},
    "schema": {"structured_outputs": StructuredOutputsParams(json=RECORD), "max_tokens": 70},
    "bad words": {"bad_words": ["aa", "bc", "dd", "ef"], "allowed_token_ids": list(LETTERS)},
}


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def expected(model):
    return reference_greedy(model, PROMPT, 40).token_ids


def outputs(llm, prompts, params):
    results = llm.generate(prompts, params, use_tqdm=False)
    return results, [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_same_tokens_text_and_logprobs(tiny_folder, setting):
    params = SamplingParams(**{"seed": 3, "max_tokens": 24, "logprobs": 2} | SETTINGS[setting])
    results, plain = outputs(harsh_llm(tiny_folder), TEXTS, params)
    llm = scripted_llm(tiny_folder, answers_in(results), "random", block_size=4, num_blocks=99)
    assert outputs(llm, TEXTS, params)[1] == plain
    assert_accepted_and_rejected(llm)

    # With right guesses, a row that lacked its penalty or mask would show as a rejection.
    llm = scripted_llm(tiny_folder, answers_in(results))
    assert outputs(llm, TEXTS, params)[1] == plain
    assert llm.engine.stats().accepted_tokens == llm.engine.stats().draft_tokens > 10


@pytest.mark.parametrize("options", [*CHEAPER_FORMATS, {"enforce_eager": True}], ids=str)
def test_the_same_bits_in_every_format(tiny_folder, options):
    params = SamplingParams(seed=1, max_tokens=24, logprobs=3, logit_bias=LETTERS)
    llm = speculating_llm(tiny_folder, **options)
    assert (
        outputs(llm, TEXTS, params)[1]
        == outputs(harsh_llm(tiny_folder, **options), TEXTS, params)[1]
    )
    assert_accepted_and_rejected(llm)


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3_text"])
def test_hugging_faces_tokens(family, backend):
    model = tiny_model(family)
    expected = reference_greedy(model, PROMPT, 24).token_ids
    llm = scripted_llm(model, expected, "random", attention_backend=backend, block_size=4)
    assert generate(llm, PROMPT, greedy(24)).token_ids == expected
    assert_accepted_and_rejected(llm)


@pytest.mark.triton
def test_hugging_faces_tokens_from_triton(model, expected):
    options = {"attention_backend": "triton", "device": TRITON_DEVICE, "max_num_batched_tokens": 4}
    llm = scripted_llm(model, expected, "random", **options)
    assert generate(llm, PROMPT, greedy(12)).token_ids == expected[:12]
    assert_accepted_and_rejected(llm)


@pytest.mark.hub
def test_hugging_faces_tokens_from_a_real_model():
    text = "Fix the spelling: The ferry leeves the north pier at nine, and the south peer at noon."
    llm = speculating_llm(DEFAULT_MODEL)
    (result,) = llm.chat([{"role": "user", "content": text}], greedy(40))
    reference = reference_greedy(load_reference(DEFAULT_MODEL), result.prompt_token_ids, 40)
    assert result.outputs[0].token_ids == reference.token_ids
    assert_accepted_and_rejected(llm)


def test_drafts_share_a_pass_with_prompts_and_decodes(model, expected):
    llm = scripted_llm(model, expected, most=3)
    engine, others = llm.engine, [random_ids(5, seed=1), random_ids(9, seed=2)]
    engine.add_request("drafts", as_prompt(PROMPT), greedy(12))
    unchanged = [lambda _, scores: scores]
    engine.add_request("decodes", as_prompt(others[0]), greedy(4, logits_processors=unchanged))
    engine.step()
    engine.add_request("prompt", as_prompt(others[1]), greedy(1))
    results = drain(engine)
    assert llm.steps[1] == [(13, 14), (5, 6), (0, 9)] and llm.drafts[1] == [expected[1:4], [], []]
    assert results["drafts"].outputs[0].token_ids == expected[:12]
    for name, prompt, length in zip(["decodes", "prompt"], others, [4, 1], strict=True):
        tokens = reference_greedy(model, prompt, length).token_ids
        assert results[name].outputs[0].token_ids == tokens


def test_beams_and_logits_processors_do_not_speculate(model):
    llm, lengths = speculating_llm(model), []
    prompt = [1, 2, 3] * 5

    def note_length(input_ids, scores):
        lengths.append(input_ids.shape[1])
        return scores

    bias = {"logit_bias": {1: 50}}
    generate(llm, prompt, greedy(9, logits_processors=[note_length], **bias))
    llm.beam_search(as_prompt(prompt), BeamSearchParams(max_tokens=9))
    assert lengths == [*range(15, 24)] and llm.engine.stats().draft_tokens == 0
    generate(llm, prompt, greedy(9, **bias))
    assert llm.engine.stats().accepted_tokens > 0


def test_a_stop_among_accepted_drafts_ends_the_answer_there(tiny_folder):
    """A draft ends before a stop token. A stop string shows only at commit."""
    params = {"seed": 0, "logit_bias": dict.fromkeys(range(66, 92), 50), "max_tokens": 9}
    whole = generate(harsh_llm(tiny_folder), "a", SamplingParams(**params))
    assert whole.text[2] not in whole.text[:2]
    for stop, drafted in [
        ({"stop": whole.text[2]}, 3),
        ({"stop_token_ids": whole.token_ids[2:3]}, 1),
    ]:
        llm = scripted_llm(tiny_folder, whole.token_ids, most=6)
        answer = generate(llm, "a", SamplingParams(**params | stop | {"max_tokens": 5}))
        assert (answer.token_ids, answer.finish_reason) == (whole.token_ids[:3], "stop")
        assert answer.text == whole.text[:2] and len(llm.drafts[1][0]) == drafted


def test_the_context_cuts_a_draft_short(model):
    prompt = random_ids(47)
    expected = reference_greedy(model, prompt, 9).token_ids
    llm = scripted_llm(model, expected, most=4, max_model_len=50)
    answer = generate(llm, prompt, greedy(9))
    assert llm.drafts == [[[]], [expected[1:2]]]  # at length 48, one draft token and one drawn
    assert (answer.token_ids, answer.finish_reason) == (expected[:3], "length")


@pytest.mark.parametrize(("mode", "blocks_kept"), [("right", 2), ("wrong", 1)])
def test_a_block_is_taken_for_a_draft_and_returned_if_rejected(model, expected, mode, blocks_kept):
    llm, held = scripted_llm(model, expected, mode, most=4), []
    llm.engine.listeners.append(lambda _: held.append(llm.engine.stats().used_blocks))
    llm.engine.add_request("a", as_prompt(PROMPT), greedy(20))
    for _ in range(2):  # the second step starts with 14 tokens
        llm.engine.step()
    assert held == [1, 2] and llm.engine.stats().used_blocks == blocks_kept
    assert drain(llm.engine)["a"].outputs[0].token_ids == expected[:20]


def test_with_no_block_free_the_draft_is_shorter_and_nobody_is_preempted(model, expected):
    llm = scripted_llm(model, expected, most=4, num_blocks=2)
    llm.engine.add_request("a", as_prompt(PROMPT), greedy(19))
    llm.engine.add_request("b", as_prompt([1]), greedy(2))  # it holds the other block
    results = drain(llm.engine)
    assert llm.drafts[1] == [expected[1:3], []] and llm.engine.stats().preemptions == 0
    assert results["a"].outputs[0].token_ids == expected[:19]


def test_drafts_share_what_is_left_of_the_token_budget(model, expected):
    llm = scripted_llm(model, expected, max_num_batched_tokens=7)
    llm.generate([as_prompt(PROMPT)] * 2, greedy(30), use_tqdm=False)
    lengths = [list(map(len, step)) for step in llm.drafts]
    assert [3, 2] in lengths and all(len(step) + sum(step) <= 7 for step in lengths)


def test_nothing_rejected_enters_the_prefix_cache(model, expected):
    llm = scripted_llm(model, expected, "wrong", block_size=2)
    generate(llm, PROMPT, greedy(12))
    assert llm.engine.stats().draft_tokens > 20
    for length in range(14, 27):  # a slot that held a rejected token's K/V would change the logits
        prompt, params = as_prompt((PROMPT + expected)[:length]), greedy(1, logprobs=5)
        (hit,), (fresh,) = llm.generate(prompt, params), harsh_llm(model).generate(prompt, params)
        assert hit.num_cached_tokens == (length - 1) // 2 * 2 and hit.outputs == fresh.outputs


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_preemption_under_a_schema(tiny_folder, mode):
    params = SamplingParams(seed=3, logprobs=1, n=2, **SETTINGS["schema"])
    results, plain = outputs(harsh_llm(tiny_folder), TEXTS, params)
    options = {"block_size": 4, "num_blocks": 24, "preemption_mode": mode}
    llm = scripted_llm(tiny_folder, answers_in(results), "random", **options)
    assert outputs(llm, TEXTS, params)[1] == plain
    stats = llm.engine.stats()
    assert stats.preemptions > 0 and (stats.swaps > 0) == (mode == "swap")
    assert_accepted_and_rejected(llm)


def test_a_draft_ends_before_a_token_that_the_mask_forbids(tiny_folder):
    params = greedy(9, structured_outputs=StructuredOutputsParams(regex="aaab+"))
    llm = scripted_llm(tiny_folder, [66] * 9)
    assert generate(llm, "x", params).text == "aaabbbbbb" and llm.drafts[1] == [[66, 66]]


def test_slow_masks_make_drafts_rare_and_fail_no_request(tiny_folder, monkeypatch):
    """A real mask then takes 15 ms, just within its limit, and a draft's takes 30."""
    monkeypatch.setattr(constraint, "time", SimpleNamespace(thread_time=count(step=0.015).__next__))
    params = greedy(200, structured_outputs=StructuredOutputsParams(regex="a{200}"))
    llm = scripted_llm(tiny_folder, [66] * 200)
    assert generate(llm, "x", params).text == "a" * 200
    assert 5 < llm.engine.stats().draft_tokens < 20


def test_a_step_that_fails_gives_its_drafts_blocks_back(model, expected, monkeypatch):
    engine = scripted_llm(model, expected, block_size=2).engine
    engine.add_request("a", as_prompt(PROMPT), greedy(20))
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.runner, "logits", lambda *_: 1 / 0)
        engine.step()
    stats = engine.stats()
    assert (stats.used_blocks, stats.draft_tokens) == (7, 0) and stats.peak_used_blocks > 7
    assert drain(engine)["a"].outputs[0].token_ids == expected[:20]


def test_small_verifying_steps_are_replayed(model, expected, monkeypatch):
    llm = scripted_llm(model, expected, "random", most=7)
    runner, eager = llm.engine.runner, []
    forward = runner.model.forward
    monkeypatch.setattr(runner.model, "forward", lambda *a: eager.append(a) or forward(*a))
    assert generate(llm, PROMPT, greedy(40)).token_ids == expected
    assert len(eager) == 1 and {len(step[0]) for step in llm.drafts} >= {0, 7}


class OfOneKind(Scripted):
    def guess_one(self, draft):
        guess = super().guess_one(draft)
        return guess and Guess(guess.token_id, "kind", 0.7)


def adapting_llm(model, answer, mode):
    llm = speculating_llm(model, num_blocks=256)
    llm.engine.speculator.proposers = [OfOneKind(lambda _: answer, mode)]
    llm.engine.speculator.pass_time = PassTime(1.0, 0.15)
    return llm


def test_the_length_follows_recent_acceptance_down_to_none_and_back(model):
    answer = generate(harsh_llm(model), PROMPT, greedy(200)).token_ids
    llm = adapting_llm(model, answer, "wrong")
    llm.engine.add_request("a", as_prompt(PROMPT), greedy(200))
    for _ in range(60):
        llm.engine.step()
    lengths = [len(draft) for (draft,) in llm.drafts]
    assert lengths[1] >= 3 and lengths[30:] == [0] * 30
    llm.engine.speculator.proposers[0].mode = "right"
    assert drain(llm.engine)["a"].outputs[0].token_ids == answer
    assert max(len(draft) for (draft,) in llm.drafts[60:]) > lengths[1]


def test_the_length_falls_as_the_batch_grows(model, expected):
    longest = []
    for users in (1, 4, 40):
        llm = adapting_llm(model, expected, "right")
        llm.generate([as_prompt(PROMPT)] * users, greedy(40), use_tqdm=False)
        longest.append(max(len(draft) for step in llm.drafts for draft in step))
    assert longest[0] > longest[1] > longest[2] == 0


def test_pass_times_are_recovered_from_a_clock(model, monkeypatch):
    runner, truth, now = harsh_llm(model).engine.runner, PassTime(0.1, 0.02, 0.085), [0.0]
    run = runner.run

    def timed_run(chunks):
        now[0] += truth(len(chunks))
        return run(chunks)

    monkeypatch.setattr(runner, "run", timed_run)
    monkeypatch.setattr("minipaged.speculation.costs.time.perf_counter", lambda: now[0])
    assert measure_pass_time(runner, 512) == pytest.approx(truth)


@pytest.mark.parametrize(("slowdowns", "tries"), [([], 3), ([3, 2, 1.5], 5)])
def test_passes_are_timed_until_two_tries_agree(model, monkeypatch, slowdowns, tries):
    runner, truth, passes = harsh_llm(model).engine.runner, PassTime(1e-3, 2e-4, 8e-4), []
    run = runner.run

    def timed_run(chunks):
        passes.append(truth(len(chunks)) * [*slowdowns, *[1] * 12][len(passes) // 3])
        return run(chunks)

    monkeypatch.setattr(runner, "run", timed_run)
    monkeypatch.setattr("minipaged.speculation.costs.time.perf_counter", lambda: sum(passes))
    assert measure_pass_time(runner, 512) == pytest.approx(truth)
    assert len(passes) == 3 * tries


def lookup(token_ids, most, shortest=1, longest=3):
    answer = type("Answer", (), {"sequence": Sequence(token_ids), "request": None})
    proposer, draft = NgramProposer(shortest, longest), Draft(answer, most)
    while len(draft) < most and (guess := proposer.guess([draft])[0]):
        draft.append(guess.token_id, 1, answer)
    return draft.token_ids


def test_a_lookup_prefers_the_longest_match_and_then_the_latest():
    assert lookup([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], 2) == [3, 4]
    assert lookup([2, 3, 8, 2, 5, 9, 2], 2) == [5, 9]
    assert lookup([2, 3, 8, 2, 5, 9, 2], 2, shortest=2) == lookup([1, 2, 3], 2) == []
    assert lookup([7, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


def test_the_index_finds_what_a_search_finds():
    rng = random.Random(0)
    for _ in range(100):
        shortest = rng.randint(1, 3)
        index, tokens = NgramIndex(shortest, longest := shortest + rng.randint(0, 2)), []
        for _ in range(15):
            tokens += rng.choices(range(3), k=rng.randint(1, 3))
            index.update(tokens)
            sizes = [
                n
                for n in range(shortest, longest + 1)
                if any(tokens[end - n : end] == tokens[-n:] for end in range(n, len(tokens)))
            ]
            length, end = index.match_length, index.match_end
            assert min(length, longest) == max(sizes, default=0)
            assert not length or (
                tokens[end - length : end] == tokens[-length:] and end < len(tokens)
            )


def test_a_lookup_reads_no_more_of_a_long_context_than_of_a_short_one():
    class Counting(list):
        reads = 0

        def __getitem__(self, where):
            found = super().__getitem__(where)
            self.reads += len(found) if isinstance(where, slice) else 1
            return found

    def reads_for_one_token(length):
        tokens, index = Counting([1, 2] * length), NgramIndex(1, 4)
        index.update(tokens)
        tokens.append(1)
        tokens.reads = 0
        index.update(tokens)
        return tokens.reads

    assert 0 < reads_for_one_token(5000) == reads_for_one_token(5)
