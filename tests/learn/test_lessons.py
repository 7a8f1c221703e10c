"""The lessons' own cells: Hugging Face's tokens at every stage, and by that stage's mechanism."""

import itertools
from functools import partial

import pytest
import torch
import transformers

from minipaged import BeamSearchParams, SamplingParams, learn
from minipaged.bench.limit import least_seconds
from minipaged.bench.workloads import Job as BenchJob
from minipaged.learn import Job
from minipaged.learn.lab.run import differences
from minipaged.models.base import ModelShape
from minipaged.parity import reference_beams, reference_greedy
from minipaged.trace import record
from minipaged_kernels.cpu import CpuBackend
from minipaged_kernels.cpu.ceilings import Ceilings
from minipaged_kernels.cpu.int8 import Int8Linear
from support.harness import as_prompt
from support.lesson_cases import crowded, make_case, recomputed, spy_on, staggered
from support.tiny import random_ids, tiny_model

lesson = learn.Course().lesson
GPT2 = pytest.param("gpt2", marks=pytest.mark.hub)


def with_policy(policy, model, jobs, num_blocks=64, block_size=4):
    return lesson(5).serve(lesson(5).new_engine(model, policy, 64, num_blocks, block_size), jobs)


STAGES = {
    "no cache": lambda: lesson(1).generate_without_cache,
    "reserved": lambda: lesson(1).generate,
    "padded": lambda: lesson(2).generate,
    "tables": lambda: lesson(3).generate,
    "kernel": lambda: partial(lesson(4).generate, block_size=3),
    "turns": lambda: partial(with_policy, lesson(5).take_turns),
    "continuous": lambda: partial(lesson(5).generate, budget=5),
    "sharing": lambda: lesson(6).generate,
    "reserving": lambda: partial(with_policy, lesson(7).ReservingPolicy(4, 64, 24)),
    "swapping": lambda: lesson(7).generate,
    "replicas": lambda: partial(lesson(8).generate, num_replicas=2),
    "packed": lambda: lesson(9).generate,
    "choosing": lambda: partial(lesson(11).generate, budget=5),
    "speculating": lambda: partial(
        lesson(12).generate, propose=partial(lesson(12).look_up_draft, longest=2, count=3)
    ),
}


@pytest.fixture(scope="module", params=["llama", "qwen3", GPT2])
def case(request):
    return make_case(request.param, tie_word_embeddings=False)


@pytest.fixture
def spied(monkeypatch):
    return spy_on(make_case("llama"), monkeypatch)


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_gives_hugging_faces_tokens(case, stage):
    model, jobs, expected = case
    assert STAGES[stage]()(model, jobs).outputs == expected


def test_lesson_0s_model_gives_hugging_faces_logits_and_tokens():
    model, jobs, expected = make_case("llama")
    assert lesson(0).generate(model, jobs).outputs == expected
    decoder, prompt = lesson(0).Decoder(model.hf), jobs[0].prompt
    rows = list(range(len(prompt)))
    logits = decoder.forward(prompt, torch.tensor(rows), lesson(0).attend_to_whole_text, rows)
    theirs = model.hf(torch.tensor([prompt])).logits[0]
    torch.testing.assert_close(logits, theirs, atol=1e-4, rtol=1e-4)
    assert lesson(5).generate(decoder, jobs, budget=5).outputs == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("qwen2", {}),
        ("llama", {"attention_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_lesson_0_refuses_a_model_that_it_would_get_wrong(family, options):
    with pytest.raises(ValueError, match="plain Llama"):
        lesson(0).Decoder(tiny_model(family, **options))


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["llama", GPT2])
def test_the_triton_kernel_gives_hugging_faces_tokens(kind):
    model, jobs, expected = make_case(kind, head_dim=16)
    limit = 2 if kind == "gpt2" else 7  # the interpreter is slow
    jobs = [Job(job.prompt, min(job.max_new_tokens, limit)) for job in jobs]
    run = lesson(4).generate(model, jobs[::2], lesson(4, triton=True).triton_attention, 64, 8)
    assert run.outputs == [tokens[:limit] for tokens in expected[::2]]


def test_lesson_1_feeds_everything_without_a_cache_and_one_token_with(spied):
    model, jobs, _, passes = spied
    lesson(1).generate_without_cache(model, jobs[2:])
    run = lesson(1).generate(model, jobs[2:])
    assert passes == [(1, 2), (1, 3), (1, 4), (2,), (1,), (1,)]
    assert [(step.stored, step.allocated) for step in run.steps] == [(2, 640), (3, 640), (4, 640)]


def test_lesson_2_keeps_its_width_and_needs_its_mask(spied):
    model, jobs, expected, passes = spied
    lesson(2).generate(model, jobs)
    assert passes == [(3, 11)] + [(3, 1)] * (max(map(len, expected)) - 1)
    unmasked = lesson(2).generate(model, jobs, use_mask=False).outputs
    assert unmasked[0] == expected[0] and unmasked[1] != expected[1]
    late = lesson(2).generate(model, staggered(jobs))
    assert late.outputs == expected
    assert late.first_token_delay(1) == len(expected[0]) - 1


def test_a_failed_parity_check_raises(capsys):
    model, jobs, _ = make_case("llama")
    run = lesson(2).generate(model, jobs, use_mask=False)
    run.text = str
    with pytest.raises(AssertionError, match="not Hugging Face's tokens"):
        learn.check_parity(run)
    assert "B: DIFFERS at new token" in capsys.readouterr().out


def test_lesson_3_scatters_its_tables_and_wastes_less_than_a_block(spied):
    model, jobs, _, _ = spied
    run = lesson(3).generate(model, jobs)
    states = [state for step in run.steps for state in step.details["tables"].values()]
    assert all(abs(a - b) > 1 for a, b in itertools.pairwise(states[0][1]))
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
    assert gathers(lesson(3).generate) > 0


def test_lesson_5_admits_mid_run_within_its_budget(spied):
    model, jobs, expected, passes = spied
    run = lesson(5).generate(model, staggered(jobs, (0, 4, 5)), budget=5)
    assert run.outputs == expected
    assert passes[:6] == [(5,), (5,), (1,), (1,), (5,), (5,)]
    assert [step.fed for step in run.steps[4:6]] == [{0: 1, 1: 4}, {0: 1, 1: 2, 2: 2}]
    assert run.token_times(1)[0] == pytest.approx(sum(step.seconds for step in run.steps[4:6]))
    assert len(run.token_times(1)) == len(expected[1])


def test_lesson_5_preempts_and_recomputes(case):
    model, jobs, expected = case
    run = lesson(5).generate(model, staggered(jobs, (0, 1, 2)), 16, crowded(jobs), block_size=2)
    assert run.outputs == expected and recomputed(run) > 0
    victims = {victim for step in run.steps for victim in step.details["preempted"]}
    assert victims and 0 not in victims


def test_an_end_token_inside_a_prompt_ends_nothing():
    model, jobs, _ = make_case("llama")
    job = Job([*jobs[0].prompt[:4], *model.end_tokens], 3)
    assert differences(lesson(5).generate(model, [job], budget=4)) == [None]


@pytest.mark.parametrize("job", [Job([], 1), Job([1], 0), Job([1] * 8, 1)])
def test_lesson_5_refuses_what_could_never_finish(job):
    engine = lesson(5).new_engine(make_case("llama")[0], lesson(5).schedule, 8, 2, 4)
    with pytest.raises(ValueError, match="prompt"):
        engine.add(job.prompt, job.max_new_tokens)


def test_the_parts_run_together_in_the_engine(case):
    model, jobs, expected = case
    parts = {
        "allocator": lesson(3).BlockPool,
        "grow": lesson(3).grow,
        "flatten": lesson(4).flatten,
        "kernel": lesson(4).paged_attention,
        "policy": lesson(5).schedule,
    }
    sizes = {"block_size": 2, "num_blocks": crowded(jobs), "max_num_batched_tokens": 16}
    llm = learn.engine_with(model, **parts, **sizes)
    with record(llm) as trace:
        assert learn.run_engine(llm, model, staggered(jobs, (0, 1, 2))).outputs == expected
    assert set(llm.calls) == set(parts)
    assert (llm.engine.stats().preemptions > 0, llm.engine.stats().used_blocks) == (True, 0)
    assert any("needs a block and none is free" in frame.sentence for frame in trace.frames)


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


def test_a_plugged_grow_leaves_forks_to_the_engine():
    model, jobs, _ = make_case("llama")
    prompt, params = as_prompt(jobs[0].prompt), SamplingParams(n=3, seed=0, max_tokens=6)
    llms = [learn.engine_with(model, block_size=4, grow=grow) for grow in (lesson(3).grow, None)]
    ours, engines = ([c.token_ids for c in llm.generate(prompt, params)[0].outputs] for llm in llms)
    assert ours == engines and llms[0].calls["grow"] and llms[0].engine.stats().copies


def test_a_kernel_is_not_run_past_a_sliding_window():
    model, jobs, _ = make_case("mistral")
    llm = learn.engine_with(model, kernel=lesson(4).paged_attention)
    with pytest.raises(ValueError, match="sliding window"):
        learn.run_engine(llm, model, jobs)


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
    jobs, pool = staggered(jobs, (0, 1, 2)), {"num_blocks": crowded(jobs), "block_size": 2}
    paged, swapped = (lesson(7).generate(model, jobs, blocks, **pool) for blocks in (0, 99))
    careful = with_policy(
        lesson(7).ReservingPolicy(99, 640, 2 * crowded(jobs)), model, jobs, **pool
    )
    assert paged.outputs == swapped.outputs == careful.outputs == expected
    assert recomputed(paged) > recomputed(swapped) == recomputed(careful) == 0
    assert any(step.details["preempted"] for step in swapped.steps)
    at_once = [max(len(step.fed) for step in run.steps) for run in (swapped, careful)]
    assert at_once[0] > at_once[1] == 1


def test_lesson_8_spills_then_queues_then_refuses(case):
    model, jobs, expected = case
    run = lesson(8).generate(model, jobs * 2, num_replicas=2, seats=1, queue_length=1)
    assert run.outputs == expected * 2
    first = run.steps[0].details
    assert (first["running"], first["queued"], first["refused"]) == ([[0], [1]], [[2], [3]], [4, 5])
    assert run.steps[1].generated == (2, 2, 0, 0, 0, 0)  # streamed, a token at a time


def test_lesson_8s_router_trades_load_for_cached_tokens():
    model, _, _ = make_case("llama")
    history = random_ids(32)
    jobs = [Job(history, 1), Job([1, 2], 9, arrival=1), Job([*history, 7], 1, arrival=2)]
    runs = [lesson(8).generate(model, jobs, num_replicas=2, slack=slack) for slack in (0, 1)]
    assert [run.steps[2].fed[2] for run in runs] == [33, 1]


def test_lesson_9s_roofline_agrees_with_the_benchmarks_limit():
    shape, ceilings = ModelShape(2, 4, 2, 16, 64, 100), Ceilings(1e9, 1e6)
    size = lesson(9).ModelSize(5000, 6400, 2, shape.kv_bytes_per_token(torch.float32), 512)
    limits = [least_seconds([BenchJob([1] * 7, n)], shape, 5000, 2, ceilings) for n in (1, 2)]
    decode = lesson(9).pass_seconds(size, lesson(9).Machine(*ceilings), [(7, 1)])
    assert decode == pytest.approx(limits[1] - limits[0])


def test_lesson_10s_matmul_is_the_engines():
    torch.manual_seed(0)
    weight, x = torch.randint(-127, 128, (1100, 64)) / 64, torch.randn(3, 64)
    weight[:, ::32] = 127 / 64  # so that the engine's 16-bit scales lose nothing
    engines = CpuBackend(layer=Int8Linear).linear(weight)(x.numpy())
    ours = lesson(10).integer_linear(weight)(x)
    torch.testing.assert_close(ours, torch.from_numpy(engines), atol=1e-4, rtol=1e-4)
    assert (ours - x @ weight.T).abs().max() > 0.01


def test_lesson_10_rounds_a_copy_of_the_model():
    model, jobs, expected = make_case("llama", hidden_size=96, intermediate_size=64)
    assert lesson(10).generate(model, jobs, bits=3).outputs != expected
    assert lesson(5).generate(model, jobs).outputs == expected


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.7, 20, 0.8), (3.0, 999, 0.5)])
def test_lesson_11s_probabilities_are_hugging_faces(temperature, top_k, top_p):
    logits = torch.randn(8, 263, generator=torch.Generator().manual_seed(0))
    scores = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    ours = [lesson(11).probabilities(row, temperature, top_k, top_p) for row in logits]
    torch.testing.assert_close(torch.stack(ours), scores.softmax(-1))


def test_lesson_11_samples_the_engines_tokens_under_preemption():
    model, jobs, expected = make_case("llama")
    choosers = [lesson(11).sampler(seed, 1.5, 20, 0.9) for seed in range(len(jobs))]
    run = lesson(11).generate(model, jobs, choosers, 16, crowded(jobs), 2)
    assert run.outputs != expected and any(step.details["preempted"] for step in run.steps)
    llm, settings = learn.engine_with(model), {"temperature": 1.5, "top_k": 20, "top_p": 0.9}
    for seed, job in enumerate(jobs):
        params = SamplingParams(seed=seed, max_tokens=job.max_new_tokens, **settings)
        (result,) = llm.generate(as_prompt(job.prompt), params)
        assert result.outputs[0].token_ids == run.outputs[seed]


@pytest.mark.hub
def test_lesson_11s_mask_gives_hugging_faces_tokens_under_a_regular_expression():
    import regex

    model, eleven = make_case("gpt2")[0], lesson(11)
    (job,) = model.jobs(["A city and its size:"], 20)
    automaton, texts, (end,) = (
        eleven.automaton_for(" [@, #]"),
        eleven.texts_of_tokens(model),
        model.end_tokens,
    )
    pattern = regex.compile(r" \[[A-Z][a-z]*, [1-9][0-9]*\]")

    def allowed(_, ids):
        text = model.tokenizer.decode(ids[len(job.prompt) :])
        more = [i for i, t in enumerate(texts) if t and pattern.fullmatch(text + t, partial=True)]
        return more or [end]

    mask_of = partial(eleven.token_mask, automaton, token_texts=texts, end_token=end)
    choose = eleven.constrained(eleven.greedy, automaton, mask_of, texts, len(job.prompt))
    (ours,) = eleven.generate(model, [job], [choose]).outputs
    options = {"do_sample": False, "max_new_tokens": 20, "prefix_allowed_tokens_fn": allowed}
    theirs = model.hf.generate(torch.tensor([job.prompt]), **options)[0, len(job.prompt) :]
    assert ours == theirs.tolist() and ours[-1] == end


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_lesson_12_accepts_rejects_and_changes_no_token_under_preemption(temperature):
    model, jobs, expected = make_case("llama")
    choose = lesson(11).sampler(0, temperature, 20, 0.9) if temperature else lesson(11).greedy
    if temperature:
        expected = lesson(11).generate(model, jobs, [choose] * len(jobs)).outputs
    texts = [job.prompt + answer + [0] * 4 for job, answer in zip(jobs, expected, strict=True)]

    def two_right_then_two_wrong(token_ids):
        (text,) = (text for text in texts if text[: len(token_ids)] == token_ids)
        return [*text[len(token_ids) :][:2], 1, 1]

    run = lesson(12).generate(
        model, jobs, two_right_then_two_wrong, choose, 32, crowded(jobs) + 2, 2
    )
    assert run.outputs == expected and any(step.details["preempted"] for step in run.steps)
    drafts = [draft for step in run.steps for draft in step.details["drafts"].values()]
    assert len(drafts) < sum(map(len, expected)) < sum(1 + len(draft) for draft in drafts)
