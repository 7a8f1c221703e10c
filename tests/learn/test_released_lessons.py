"""What `learn.lesson` gives to notebooks of the first release, stage by stage."""

import itertools
from functools import partial

import pytest
import torch

from minipaged import BeamSearchParams, learn
from minipaged.learn import Job, baselines, lesson
from minipaged.learn.lab.run import differences
from minipaged.parity import reference_beams, reference_greedy
from support.harness import as_prompt
from support.lesson_cases import crowded, make_case, recomputed, spy_on, staggered
from support.tiny import random_ids

STAGES = {
    "no cache": lambda: lesson(1).generate_without_cache,
    "hf cache": lambda: lesson(1).generate_with_hf_cache,
    "reserved": lambda: lesson(1).generate,
    "padded": lambda: lesson(2).generate,
    "tables": lambda: lesson(3).generate,
    "twin": lambda: partial(lesson(4).generate, attention=lesson(4).twin_attention),
    "compiled": lambda: partial(lesson(4).generate, block_size=3),
    "turns": lambda: take_turns,
    "continuous": lambda: partial(lesson(5).generate, budget=5),
    "sharing": lambda: lesson(6).generate,
    "swapping": lambda: partial(lesson(7).generate, guess=4),
    "one at a time": lambda: baselines.one_at_a_time,
    "static batches": lambda: partial(baselines.static_batches, batch_size=2),
}


def take_turns(model, jobs):
    pool = lesson(5).new_pool(model, 64, 4)
    return lesson(5).serve(model, jobs, lesson(5).take_turns, 64, *pool)


@pytest.fixture(scope="module", params=["llama", "mistral"])
def case(request):
    return make_case(request.param)


@pytest.fixture
def spied(monkeypatch):
    return spy_on(make_case("llama"), monkeypatch)


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_gives_hugging_faces_tokens(case, stage):
    model, jobs, expected = case
    assert STAGES[stage]()(model, jobs).outputs == expected


@pytest.mark.triton
def test_the_triton_kernel_gives_hugging_faces_tokens():
    model, jobs, expected = make_case("mistral")
    limit = 7  # the interpreter is slow
    jobs = [Job(job.prompt, min(job.max_new_tokens, limit)) for job in jobs]
    run = lesson(4).generate(model, jobs[::2], lesson(4).triton_attention, block_size=6)
    assert run.outputs == [tokens[:limit] for tokens in expected[::2]]


def test_lesson_1_feeds_everything_without_a_cache_and_one_token_with(spied):
    model, jobs, _, passes = spied
    for generate, shapes in [
        (lesson(1).generate_without_cache, [(1, 2), (1, 3), (1, 4)]),
        (lesson(1).generate_with_hf_cache, [(1, 2), (1, 1), (1, 1)]),
        (lesson(1).generate, [(2,), (1,), (1,)]),
    ]:
        passes.clear()
        generate(model, jobs[2:])
        assert passes == shapes
    assert lesson(1).ReservedCache(model).keys.shape[1] == model.context == 640


def test_lesson_2_keeps_its_width_and_needs_its_mask(spied):
    model, jobs, expected, passes = spied
    lesson(2).generate(model, jobs)
    assert passes == [(3, 11)] + [(3, 1)] * (max(map(len, expected)) - 1)
    unmasked = lesson(2).generate(model, jobs, use_mask=False).outputs
    assert unmasked[0] == expected[0] and unmasked[1] != expected[1]
    late = lesson(2).generate(model, staggered(jobs))
    assert late.outputs == expected
    assert late.first_token_delay(1) == len(expected[0]) - 1


def test_lesson_3_scatters_its_tables_and_wastes_less_than_a_block(spied):
    model, jobs, _, _ = spied
    run = lesson(3).generate(model, jobs)
    states = [state for step in run.steps for state in step.details["tables"].values()]
    assert any(b != a + 1 for _, table in states for a, b in itertools.pairwise(table))
    assert all(0 <= 4 * len(table) - stored < 4 for stored, table in states)


def test_lesson_4_is_flat_and_gathers_nothing(spied):
    model, jobs, _, passes = spied

    def gathers(generate):
        """Operations that copied from the pool by index."""
        with torch.profiler.profile(record_shapes=True) as profiler:
            generate(model, jobs, num_blocks=61)
        copies = [e for e in profiler.events() if e.name in ("aten::index", "aten::index_select")]
        return sum(event.input_shapes[0][:1] in ([61], [61 * 4]) for event in copies)

    assert gathers(lesson(4).generate) == 0
    assert passes[:4] == [(11 + 6 + 2,), (3,), (3,), (2,)]
    assert gathers(partial(lesson(4).generate, attention=lesson(4).twin_attention)) == 0
    assert gathers(lesson(3).generate) > 0


def test_lesson_5_admits_mid_run_within_its_budget(spied):
    model, jobs, expected, passes = spied
    run = lesson(5).generate(model, staggered(jobs, (0, 4, 5)), budget=5)
    assert run.outputs == expected
    assert passes[:6] == [(5,), (5,), (1,), (1,), (5,), (5,)]
    assert [step.fed for step in run.steps[4:6]] == [{0: 1, 1: 4}, {0: 1, 1: 2, 2: 2}]


def test_lesson_5_preempts_and_recomputes(case):
    model, jobs, expected = case
    run = lesson(5).generate(model, staggered(jobs, (0, 1, 2)), 16, crowded(jobs), block_size=2)
    assert run.outputs == expected
    once = sum(len(job.prompt) + len(out) - 1 for job, out in zip(jobs, expected, strict=True))
    assert sum(sum(step.fed.values()) for step in run.steps) > once


def test_the_three_parts_run_together_in_the_engine(case):
    model, jobs, expected = case
    llm = learn.engine_with(
        model,
        allocator=lesson(3).BlockPool,
        attention=lesson(4).cpu_attention,
        policy=lesson(5).schedule,
        block_size=2,
        num_blocks=crowded(jobs),
        max_num_batched_tokens=16,
    )
    assert learn.run_engine(llm, model, staggered(jobs, (0, 1, 2))).outputs == expected
    assert set(llm.calls) == {"allocator", "attention", "policy"}
    assert (llm.engine.stats().preemptions > 0, llm.engine.stats().used_blocks) == (True, 0)


def test_lesson_6_forks_share_a_prompt_and_need_their_copies(case):
    model, jobs, _ = case
    prompt = jobs[0].prompt[:7]
    forks = [Job([*prompt, token_id], 6) for token_id in (5, 40, 99)]
    expected = [reference_greedy(model.hf, job.prompt, 6).token_ids for job in forks]
    run = lesson(6).generate_forks(model, forks, lesson(6).CopyingMemory)
    assert run.outputs == expected
    assert [step.fed for step in run.steps[:2]] == [{0: 7}, {0: 1, 1: 1, 2: 1}]
    first, second = zip(*(t for _, t in run.steps[1].details["tables"].values()), strict=True)
    assert (len(set(first)), len(set(second))) == (1, 3)
    assert lesson(6).generate_forks(model, forks, lesson(6).ForkingMemory).outputs != expected


def test_lesson_6_finds_prefixes_and_evicts_them():
    model, _, _ = make_case("llama")
    common, other = random_ids(12), random_ids(22, seed=1)
    prompts = [[*common, 1], [*common, 2, 3], common, other, [*common, 4]]
    jobs = [Job(prompt, 2, 3 * index) for index, prompt in enumerate(prompts)]
    run = lesson(6).generate(model, jobs, num_blocks=6)
    assert differences(run) == [None] * 5
    assert [run.steps[job.arrival].fed[r] for r, job in enumerate(jobs)] == [13, 2, 4, 22, 13]


def test_lesson_6s_pool_counts_for_the_engines_samples_and_beams():
    model, jobs, _ = make_case("llama")
    llm = learn.engine_with(model, allocator=lesson(6).CountingPool, block_size=4, num_blocks=32)
    prompt, params = as_prompt(jobs[0].prompt), BeamSearchParams(beam_width=3, max_tokens=8)
    beams = [beam.tokens for beam in llm.beam_search(prompt, params)[0].sequences]
    assert beams == reference_beams(model.hf, jobs[0].prompt, 3, 8)
    assert llm.calls["share"] and llm.engine.scheduler.blocks.pool.num_free == 32


def test_lesson_7_reserves_or_swaps_instead_of_recomputing(case):
    model, jobs, expected = case
    pool = {"num_blocks": crowded(jobs), "block_size": 2}
    generate = partial(lesson(7).generate, model, staggered(jobs, (0, 1, 2)), **pool)
    paged, swapped, careful = generate(), generate(host_blocks=99), generate(guess=99)
    assert paged.outputs == swapped.outputs == careful.outputs == expected
    assert recomputed(paged) > recomputed(swapped) == recomputed(careful) == 0
    assert recomputed(generate(host_blocks=1)) > 0
    at_once = [max(len(step.fed) for step in run.steps) for run in (swapped, careful)]
    assert at_once[0] > at_once[1] == 1


def test_interleaving_overflows_only_when_its_rule_guesses_too_low(case):
    model, jobs, expected = case
    slots = sum(len(job.prompt) for job in jobs) + 4
    wise, naive = baselines.LearnedReserve([10] * 9), baselines.LearnedReserve([1] * 9)
    for rule, overflows in [
        (baselines.WorstCase(slots), False),
        (baselines.FixedReserve(18), False),
        (baselines.FixedReserve(1), True),
        (wise, False),
        (naive, True),
    ]:
        run = baselines.interleaved(model, jobs, slots, rule)
        assert run.outputs == expected
        assert all(len(step.fed) <= 1 and step.stored <= slots for step in run.steps)
        assert any(step.details["dropped"] for step in run.steps) == overflows
        assert (recomputed(run) > 0) == overflows
    assert naive.guess > 1 and sorted(naive.past[9:]) == sorted(map(len, expected))


def test_lesson_8_spills_then_queues_then_refuses(case):
    model, jobs, expected = case
    replicas = [lesson(8).Replica(model, seats=1, queue=1) for _ in range(2)]
    run = lesson(8).generate(model, jobs * 2, replicas)
    assert run.outputs == expected * 2
    assert (run.steps[0].fed, run.steps[0].details["refused"]) == ({0: 1, 1: 1}, [4, 5])
    assert run.steps[1].generated == (2, 2, 0, 0, 0, 0)  # streamed, a token at a time


class AlwaysBlockZero:
    num_free = 9

    def __init__(self, num_blocks):
        self.allocate, self.free = lambda: 0, lambda block: None


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"allocator": AlwaysBlockZero}, "not a free block"),
        ({"policy": lambda running, waiting, *_: []}, "scheduled nothing"),
        ({"policy": lambda running, waiting, *_: [(waiting.pop(), 1)]}, "exactly one of"),
        ({"policy": lambda running, waiting, *_: [(waiting[0], 1)]}, "that have blocks"),
    ],
)
def test_a_broken_part_is_told_what_it_did(part, problem):
    model, jobs, _ = make_case("llama")
    with pytest.raises(ValueError, match=problem):
        learn.run_engine(learn.engine_with(model, block_size=2, **part), model, jobs)


def test_a_failed_parity_check_raises(capsys):
    model, jobs, _ = make_case("llama")
    run = lesson(2).generate(model, jobs, use_mask=False)
    run.text = str
    with pytest.raises(AssertionError, match="not Hugging Face's tokens"):
        learn.check_parity(run)
    assert "B: DIFFERS at new token" in capsys.readouterr().out
