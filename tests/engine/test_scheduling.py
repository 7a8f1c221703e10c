"""Awkward moments in the life of a request, on a real engine."""

import copy
import signal
import sys

import pytest

from minipaged.parity import reference_greedy
from support.harness import as_prompt, assert_matches_hf, drain, generate, greedy, harsh_llm
from support.tiny import random_ids, tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def test_the_context_length_ends_a_sequence(model):
    output = generate(harsh_llm(model, max_model_len=50), random_ids(45), greedy(10))
    assert output.token_ids == reference_greedy(model, random_ids(45), 5).token_ids
    assert output.finish_reason == "length"


@pytest.mark.parametrize("max_tokens", [8, None])
def test_the_whole_pool_ends_a_sequence(model, max_tokens):
    llm = harsh_llm(model, block_size=4, num_blocks=2)
    output = generate(llm, random_ids(7), greedy(max_tokens))
    assert (len(output.token_ids), output.finish_reason) == (1, "length")


def test_a_prompt_that_can_never_fit_is_refused_at_once(model):
    llm = harsh_llm(model, num_blocks=4)
    with pytest.raises(ValueError, match="100 tokens, but the KV pool allows 64"):
        llm.engine.add_request("long", as_prompt(random_ids(100)))
    assert not llm.engine.has_unfinished_requests()
    assert_matches_hf(llm, model, [random_ids(5)], 8)


def test_a_repeated_prompt_shares_blocks_and_writes_to_none_of_them(model):
    llm = harsh_llm(model)
    prompt = random_ids(32)
    together = assert_matches_hf(llm, model, [prompt, prompt], 8)
    later = assert_matches_hf(llm, model, [prompt], 8)
    # The last token's logits are needed, so its block is computed again rather than shared.
    assert [result.num_cached_tokens for result in together + later] == [0, 16, 16]
    assert llm.steps[:2] == [[(0, 32)], [(32, 33), (16, 32)]]


def test_a_prefix_that_arrives_many_times_at_once_is_computed_once(model):
    llm = harsh_llm(model, max_num_batched_tokens=40)
    prompts = [random_ids(96) + random_ids(3, seed) for seed in range(1, 7)]
    assert_matches_hf(llm, model, prompts, 1)
    assert sum(end - start for step in llm.steps for start, end in step) == 96 + 6 * 3


def test_a_request_waiting_for_a_prefix_holds_nobody_up(model):
    llm = harsh_llm(model)
    assert_matches_hf(llm, model, [random_ids(20), random_ids(20), random_ids(9, seed=1)], 4)
    assert llm.steps[0] == [(0, 20), (0, 9)]


def test_an_evicted_prefix_is_a_miss(model):
    llm = harsh_llm(model, num_blocks=4)
    a, b = random_ids(40), random_ids(55, seed=1)
    results = [assert_matches_hf(llm, model, [prompt], 8)[0] for prompt in (a, a, b, a)]
    assert [result.num_cached_tokens for result in results] == [0, 32, 0, 0]


def test_blocks_never_computed_are_no_hit(model):
    llm = harsh_llm(model, max_num_batched_tokens=24)
    llm.engine.add_request("first", as_prompt(random_ids(70)))
    llm.engine.step()
    llm.engine.abort_request("first")
    assert assert_matches_hf(llm, model, [random_ids(70)], 8)[0].num_cached_tokens == 16


def test_prefix_caching_can_be_turned_off(model):
    llm = harsh_llm(model, enable_prefix_caching=False)
    for _ in range(2):
        assert_matches_hf(llm, model, [random_ids(40)] * 2, 4)
    assert llm.engine.stats().prefix_hit_tokens == 0
    assert llm.steps[0] == [(0, 40), (0, 40)]


def test_chunks_of_a_prompt_share_steps_with_decodes(model):
    llm = harsh_llm(model, max_num_batched_tokens=6)
    assert_matches_hf(llm, model, [random_ids(1, seed=1), random_ids(21)], 8)
    assert llm.steps[:5] == [[(i, i + 1), (5 * i, min(5 * i + 5, 21))] for i in range(5)]


def test_two_prompts_that_fit_only_in_turn_do_not_thrash(model):
    llm = harsh_llm(model, block_size=4, num_blocks=8, max_num_batched_tokens=4)
    assert_matches_hf(llm, model, [random_ids(28, seed) for seed in (1, 2)], 4)
    assert len(llm.steps) == 2 * (7 + 3)
    assert llm.engine.stats().preemptions == 0


def test_a_preempted_stream_neither_repeats_nor_changes_what_it_gave(model):
    engine = harsh_llm(model, block_size=4, num_blocks=8).engine
    engine.add_request("old", as_prompt(random_ids(12, seed=1)), greedy(20))
    engine.add_request("young", as_prompt(random_ids(12)), greedy(20, logprobs=1))
    outputs, copies = [], []
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.request_id == "young":
                assert engine.stats().preemptions == (len(outputs) >= 5)
                outputs.append(output)
                copies.append(copy.deepcopy(output))
    assert outputs == copies
    expected = reference_greedy(model, random_ids(12), 20).token_ids
    assert [o.outputs[0].token_ids for o in outputs] == [expected[:n] for n in range(1, 21)]
    assert [o.finished for o in outputs] == [False] * 19 + [True]


def test_aborts_are_harmless_at_any_time(model):
    engine = harsh_llm(model, max_num_seqs=3).engine
    for name, length in [("done", 1), ("running", 9), ("kept", 9), ("waiting", 9)]:
        engine.add_request(name, as_prompt(random_ids(5)), greedy(length))
    assert engine.step()[0].finished
    assert (engine.stats().running, engine.stats().waiting) == (2, 1)
    engine.abort_request(["done", "running", "running", "waiting", "unknown"])
    engine.abort_request("running")
    results = drain(engine)
    assert list(results) == ["kept"]
    assert (
        results["kept"].outputs[0].token_ids == reference_greedy(model, random_ids(5), 9).token_ids
    )
    assert engine.stats().used_blocks == 0
    assert engine.step() == []


def test_an_abort_in_the_middle_of_a_step_waits_for_its_end(model):
    def abort_the_other(input_ids, scores):
        engine.abort_request("victim")
        return scores

    engine = harsh_llm(model).engine
    engine.add_request(
        "kept", as_prompt(random_ids(5)), greedy(9, logits_processors=[abort_the_other])
    )
    engine.add_request("victim", as_prompt(random_ids(7)), greedy(9))
    (result,) = drain(engine).values()
    assert result.outputs[0].token_ids == reference_greedy(model, random_ids(5), 9).token_ids
    assert engine.stats().used_blocks == 0


def test_the_output_of_an_interrupted_step_comes_with_the_next(model, monkeypatch):
    engine = harsh_llm(model).engine
    engine.add_request("a", as_prompt([1]), greedy(1))
    update = engine._commit

    def update_then_interrupt(*arguments):
        update(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(engine, "_commit", update_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert drain(engine)["a"].finished


def test_a_request_id_names_one_live_request(model):
    engine = harsh_llm(model).engine
    engine.add_request("a", as_prompt([1]))
    with pytest.raises(ValueError, match="'a' is in use"):
        engine.add_request("a", as_prompt([2]))
    assert drain(engine)["a"].prompt_token_ids == [1]
    engine.add_request("a", as_prompt([2]))
    assert drain(engine)["a"].prompt_token_ids == [2]


def test_ctrl_c_on_any_line_of_the_bookkeeping_leaks_nothing(model):
    llm = harsh_llm(model, block_size=2, num_blocks=5)
    prompts = [[1, 2, 3], [1, 2, 4], [5]]
    files = ("pool.py", "manager.py", "prefix_cache.py", "scheduler.py", "runner.py", "request.py")

    def generate_until_line(interrupt_at):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            if not frame.f_code.co_filename.endswith(files):
                return None
            lines += event == "line"
            if lines == interrupt_at and event == "line":
                signal.raise_signal(signal.SIGINT)
            return trace

        llm.reset_prefix_cache()
        llm.steps.clear()
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            llm.generate([as_prompt(prompt) for prompt in prompts], greedy(4), use_tqdm=False)
        finally:
            sys.settrace(previous)
        return lines

    # A shell ignores SIGINT for background jobs, and Python then installs no handler.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        generate_until_line(None)
        for line in range(1, generate_until_line(None) - 50, 7):
            with pytest.raises(KeyboardInterrupt):
                generate_until_line(line)
            assert llm.engine.stats().used_blocks == 0
            assert not llm.engine.has_unfinished_requests()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert llm.engine.stats().preemptions > 0
    assert_matches_hf(llm, model, prompts, 6)


def test_a_failing_logits_processor_harms_only_its_own_request(model):
    def broken(input_ids, scores):
        if input_ids.shape[1] == 7:
            raise ZeroDivisionError("my bug")
        return scores

    llm = harsh_llm(model)
    params = [greedy(9), greedy(9, logits_processors=[broken])]
    with pytest.raises(ZeroDivisionError, match="my bug"):
        llm.generate([as_prompt(random_ids(5))] * 2, params)
    assert (llm.engine.stats().used_blocks, llm.engine.has_unfinished_requests()) == (0, False)

    for name, each in zip(["good", "bad"], params, strict=True):
        llm.engine.add_request(name, as_prompt(random_ids(5)), each)
    good, bad = (result.outputs[0] for result in drain(llm.engine).values())
    assert good.token_ids == reference_greedy(model, random_ids(5), 9).token_ids
    assert (bad.finish_reason, bad.stop_reason) == ("error", "ZeroDivisionError: my bug")
