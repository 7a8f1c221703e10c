"""Large calls beside small ones, on a real engine."""

import random
import sys
from dataclasses import replace

import pytest

from minipaged import BeamSearchParams, SamplingParams
from minipaged.engine.fair_scheduler import FairScheduler
from minipaged.engine.fairness import equal_shares
from minipaged.engine.scheduler import Scheduler
from minipaged.parity import reference_greedy
from support.harness import as_prompt, drain, greedy, harsh_llm
from support.tiny import random_ids, tiny_model

CHAT = random_ids(30, seed=99)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def add_call(engine, prompts, params, call="large"):
    for index, prompt in enumerate(prompts):
        request = engine.validator.make_request(f"{call} {index}", as_prompt(prompt), params)
        engine.enqueue(request, call)


def steps_of_a_chat(engine, model, each_step=lambda: None):
    """The steps, from 1, in which a chat of ten tokens got them."""
    engine.add_request("chat", as_prompt(CHAT), greedy(10))
    steps = []
    for step in range(1, 200):
        outputs = {output.request_id: output for output in engine.step()}
        each_step()
        steps += [step] * ("chat" in outputs)
        if len(steps) == 10:
            break
    assert outputs["chat"].outputs[0].token_ids == reference_greedy(model, CHAT, 10).token_ids
    assert engine.has_unfinished_requests(), "the large call must outlast the chat"
    return steps


@pytest.mark.parametrize(
    ("total", "demands", "shares"),
    [
        (10, [3, 4], [3, 4]),
        (10, [100, 1, 100], [4, 1, 5]),
        (12, [5, 2, 100], [5, 2, 5]),
        (3, [9, 9, 9], [1, 1, 1]),
    ],
)
def test_equal_shares(total, demands, shares):
    assert equal_shares(total, demands) == shares


@pytest.mark.parametrize("head_start", [0, 3])
@pytest.mark.parametrize("num_prompts", [2, 8])
def test_a_chat_beside_many_samples_never_pauses(model, num_prompts, head_start):
    engine = harsh_llm(model, num_blocks=4096).engine
    prompts = [random_ids(20, seed) for seed in range(num_prompts)]
    add_call(engine, prompts, SamplingParams(n=128, max_tokens=100))
    assert (engine.stats().running, engine.stats().waiting) == (0, 128 * num_prompts)
    for _ in range(head_start):
        engine.step()
    stats = []
    assert steps_of_a_chat(engine, model, lambda: stats.append(engine.stats())) == [*range(1, 11)]
    counts = {(each.running, each.waiting) for each in stats[:-1]}
    assert counts == {(256, 128 * num_prompts + 1 - 256)}
    assert engine.stats().preemptions == 0, "a paused sequence keeps its blocks"


@pytest.mark.parametrize(
    ("length", "params"), [(600, greedy(1)), (5, SamplingParams(n=100, max_tokens=50))]
)
def test_a_chat_gets_its_share_of_the_token_budget(model, length, params):
    engine = harsh_llm(model, num_blocks=2048, max_num_batched_tokens=64).engine
    add_call(engine, [random_ids(length, seed) for seed in range(4)], params)
    engine.step()
    assert steps_of_a_chat(engine, model) == [*range(1, 11)]


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_a_chat_takes_blocks_from_the_largest_call_and_keeps_them(model, mode):
    engine = harsh_llm(model, block_size=4, num_blocks=60, preemption_mode=mode).engine
    add_call(engine, [random_ids(6, seed) for seed in range(100)], greedy(30))
    engine.step()
    assert (engine.stats().used_blocks, engine.stats().preemptions) == (60, 0)
    assert steps_of_a_chat(engine, model) == [*range(1, 11)]
    assert engine.stats().preemptions > 3


def test_two_large_calls_halve_the_seats(model):
    engine = harsh_llm(model, max_num_seqs=8).engine
    for call in "ab":
        add_call(engine, [random_ids(3, seed) for seed in range(12)], greedy(9), call)
        served = [output.request_id for output in engine.step()]
    assert served == [f"{call} {index}" for index in range(4) for call in "ab"]
    assert (engine.stats().running, engine.stats().waiting) == (8, 16)


def test_calls_that_wait_for_a_prefix_leave_their_tokens_to_the_one_that_computes_it(model):
    llm = harsh_llm(model, num_blocks=256, max_num_batched_tokens=512)
    for number in range(64):
        params = SamplingParams(n=2, max_tokens=2)
        llm.engine.add_request(str(number), as_prompt([*random_ids(496), number]), params)
    drain(llm.engine)
    assert llm.steps[:2] == [[(0, 497)], [(497, 498)] + [(496, 497)] * 63 + [(497, 498)]]


def test_calls_that_wait_for_blocks_leave_their_seats_and_preempt_nothing_in_vain(model):
    llm = harsh_llm(model, num_blocks=30, max_num_seqs=16)
    for number in range(8):  # one prompt and its samples take 19 + 7 blocks
        params = SamplingParams(n=8, max_tokens=3, ignore_eos=True)
        llm.engine.add_request(str(number), as_prompt(random_ids(300, number)), params)
    drain(llm.engine)
    assert llm.steps == [[(0, 300)], [(300, 301)] * 8, [(301, 302)] * 8] * 8
    assert llm.engine.stats().preemptions == 0


def test_a_second_call_changes_nothing_that_the_first_has(model):
    engine = harsh_llm(model, block_size=4, num_blocks=12).engine
    add_call(engine, [random_ids(9 + extra) for extra in range(6)], greedy(12))
    while not engine.stats().preemptions:
        engine.step()
    plain, before = engine.scheduler, engine.stats()
    assert type(plain) is Scheduler and before.prefix_hit_tokens and plain.running and plain.waiting
    engine.add_request("chat", as_prompt(CHAT), greedy(10))
    assert type(engine.scheduler) is FairScheduler
    assert engine.stats() == replace(before, waiting=before.waiting + 1)
    assert list(engine.scheduler.running) == list(plain.running)
    assert list(engine.scheduler.waiting)[:-1] == list(plain.waiting)


def test_a_generate_is_one_call(tiny_folder):
    llm = harsh_llm(tiny_folder, max_num_seqs=2)
    stream = llm.stream("a stream", greedy(200))
    next(stream)
    llm.steps.clear()
    llm.generate(["a", "b", "c"], greedy(2), use_tqdm=False)
    assert [len(step) for step in llm.steps] == [2] * 6
    calls = []
    llm.engine.listeners.append(lambda _: calls.append(len(llm.engine.scheduler.by_call)))
    llm.generate(["a", "b", "c"], greedy(1), use_tqdm=False)
    assert calls == [2, 2, 2]


@pytest.mark.parametrize("seed", range(5))
def test_calls_of_one_sequence_run_first_come_first_served(model, seed):
    """That is, exactly as the same requests do inside one call."""
    rng, runs = random.Random(seed), []
    prompts = [random_ids(8) + random_ids(rng.randint(1, 25), n) for n in range(12)]
    for is_one_call in (False, True):
        sizes = {"max_num_seqs": 5, "max_num_batched_tokens": 16}
        llm = harsh_llm(model, block_size=4, num_blocks=16, **sizes)
        if is_one_call:
            add_call(llm.engine, prompts, greedy(14))
        else:
            for index, prompt in enumerate(prompts):
                llm.engine.add_request(str(index), as_prompt(prompt), greedy(14))
        drain(llm.engine)
        runs.append(llm.steps)
        assert llm.engine.stats().preemptions > 0
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("call", "size"),
    [
        (lambda llm, n: llm.generate(as_prompt([1]), SamplingParams(n=n, max_tokens=3)), 60),
        (lambda llm, n: llm.generate([as_prompt([1, 2])] * n, greedy(3)), 60),
        (lambda llm, n: llm.beam_search(as_prompt([1]), BeamSearchParams(beam_width=n)), 10),
    ],
    ids=["samples", "prompts", "beams"],
)
def test_ten_times_the_work_takes_ten_times_the_lines(model, call, size):
    llm = harsh_llm(model, num_blocks=1024, max_num_seqs=20)

    def lines_executed(size):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace if frame.f_globals.get("__name__", "").startswith("minipaged.") else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            call(llm, size)
        finally:
            sys.settrace(previous)
        return lines

    assert lines_executed(10 * size) < 11 * lines_executed(size)
