"""Lesson 13's own cells: windows, states and experts in lesson 5's engine."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from minipaged import learn
from minipaged.learn import Job
from minipaged.learn.lab.random_models import random_lfm2
from minipaged.learn.lab.run import differences
from minipaged.parity import reference_greedy
from support.tiny import random_ids, tiny_model

lesson = learn.Course().lesson
NO_MODEL = SimpleNamespace(
    shape=SimpleNamespace(layers=1, kv_heads=1, head_size=1), context=99, end_tokens=set()
)


def stamp(token_ids):
    """Stands for the K/V of the last of these tokens. A float32 holds it exactly."""
    return hash(tuple(token_ids)) % 2**24


def forward_by_stamps(cache, window):
    """A pass with no model, which notices wrong K/V anywhere in a row's window."""

    def forward(plan, ready):
        batch, size = lesson(4).flatten(plan, cache.block_size), cache.block_size
        rows = [(r.token_ids, r.num_computed + n) for r, count in plan for n in range(count)]
        k = torch.tensor([float(stamp(text[: own + 1])) for text, own in rows]).view(-1, 1, 1)
        cache.write(0, batch.slots, k, k)
        tables = lesson(13).window_slots(batch, window, size)
        for (text, own), slots in zip(rows, tables, strict=True):
            wanted = [stamp(text[: n + 1]) for n in range(own + 1)][-window:]
            assert cache.gather(0, slots)[0].flatten().tolist()[: len(wanted)] == wanted
        texts = [r.token_ids[: len(r.token_ids) - n] for r in ready for n in back(r.draft)]
        return torch.eye(3)[[stamp(text) % 3 for text in texts]]

    def back(draft):
        return range(len(draft), -1, -1)

    return forward


def speculate(engine, guess):
    speculator = lesson(12).Speculator(engine, guess)
    engine.proposer, engine.sampler = speculator.add_drafts, speculator.sample


def steps_under_traffic(engine, rng, fork, requests, num_steps):
    """Requests that begin alike, forks and aborts. Yields each step's plan, until all are done."""
    texts = [rng.choices(range(3), k=engine.longest) for _ in range(2)]
    for step in range(10_000):
        if step < num_steps and len(engine.waiting) < 3 and rng.random() < 0.4:
            prompt = rng.choice(texts)[: rng.randrange(1, engine.longest - 4)]
            requests.append(engine.add(prompt, rng.randint(1, engine.longest - len(prompt))))
        if step < num_steps and requests and rng.random() < 0.15:
            requests.append(fork(engine, rng.choice(engine.running or requests)))
        if (alive := [*engine.running, *engine.waiting]) and rng.random() < 0.03:
            engine.abort(rng.choice(alive))
        if engine.running or engine.waiting:
            plan = engine.step()
            assert plan, "The queue is stuck."
            yield plan
        elif step >= num_steps:
            return


def run_with_a_window(stack, seed):
    rng, acted = random.Random(seed), Counter()
    size, window = rng.choice([1, 2, 3, 4]), rng.randint(1, 7)
    sizes = rng.choice([2, 5, 64]), rng.randint(20, 28) // size, size
    engine = lesson(5).new_engine(NO_MODEL, lesson(5).schedule, *sizes)
    kind = lesson(6).CachingMemory if "caching" in stack else lesson(6).CopyingMemory
    inner = engine.memory = kind(engine.cache)
    if "swap" in stack:
        engine.memory = lesson(7).SwappingMemory(
            inner, engine.cache, lesson(7).Host(NO_MODEL, 9, size)
        )
    saved, cached = getattr(engine.memory, "saved", {}), getattr(inner, "block_of", {})
    lesson(13).add_window(engine, window)
    memory, engine.forward = engine.memory, forward_by_stamps(engine.cache, window)
    speculate(engine, lambda _: rng.choices(range(3), k=rng.randint(0, 3)))

    def fork(engine, parent):
        child = lesson(6).fork_request(engine, parent)
        acted["late fork" if memory.has_released(child) else "fork"] += 1
        return child

    for _ in steps_under_traffic(engine, rng, fork, [], 60):
        holders = Counter(block for request in engine.running for block in request.block_table)
        holders.update([memory.null_block, *cached.values()])
        assert all(inner.pool.count(n) == holders[n] for n in range(engine.cache.num_blocks))
        assert memory.null_block not in cached.values()
        acted["released"] += holders[memory.null_block] > 1
        acted["preempted"] += len(engine.preempted)
        acted["cached"] += bool(cached)
        acted["swapped"] += any(each.num_computed for each in saved.values())
    assert not saved and engine.cache.keys[:, memory.null_block].isnan().all()
    return acted


@pytest.mark.parametrize("seeds", [8, pytest.param(150, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("stack", ["copying", "caching", "swap", "swap caching"])
def test_no_window_reads_a_released_block_and_no_block_leaks(stack, seeds):
    acted = sum((run_with_a_window(stack, seed) for seed in range(seeds)), Counter())
    wanted = {"released", "preempted", "fork", "late fork"}
    wanted |= {"cached"} if "caching" in stack else set()
    assert set(acted) == wanted | ({"swapped"} if "swap" in stack else set())


@pytest.mark.parametrize(("window", "most"), [(2, 2), (5, 2), (6, 3)])
def test_a_window_gives_a_mistrals_tokens_in_blocks_that_do_not_grow(window, most):
    model = lesson(0).Decoder(tiny_model("llama"))  # of the same seed, and so the same weights
    model.hf, model.references = tiny_model("mistral", sliding_window=window), {}
    engine = lesson(5).new_engine(model, lesson(5).schedule, 4, num_blocks=11, block_size=4)
    engine.memory = lesson(6).CopyingMemory(engine.cache)
    lesson(13).add_window(engine, window)
    run = lesson(5).serve(engine, [Job(random_ids(6), 30)])
    assert differences(run) == [None]
    tables = [step.details["tables"][0][1] for step in run.steps]
    held = [set(table) - {engine.memory.null_block} for table in tables]
    assert (max(map(len, tables)), max(map(len, held))) == (9, most)


@pytest.fixture(scope="module", params=[0, 8], ids=["dense", "experts"])
def hf(request):
    return random_lfm2(num_experts=request.param)


def hybrid_engine(hf, budget=8, num_blocks=32, block_size=4, guess=None):
    kind = lesson(13).ExpertDecoder if hf.config.num_experts else lesson(13).HybridDecoder
    model = kind(hf, num_slots=200)
    engine = lesson(5).new_engine(model, lesson(5).schedule, budget, num_blocks, block_size)
    if guess:
        speculate(engine, guess)
    lesson(13).add_states(engine)
    return engine


def test_a_hit_stops_at_a_snapshot_and_leaves_it_as_it_was(hf):
    prompt = random_ids(14)
    prompts = [prompt, [*prompt[:12], 7], prompt + random_ids(5, seed=1), [*prompt[:11], 7, 7]]
    jobs = [Job(each, 4, arrival=6 * n) for n, each in enumerate(prompts)]
    run = lesson(5).serve(hybrid_engine(hf), jobs)
    assert differences(run) == [None] * 4 and len(set(map(str, run.outputs))) == 4
    computed = [sum(step.fed.get(n, 0) for step in run.steps) - 3 for n in range(4)]
    assert computed == [14, 1, 7, 13]


def test_states_follow_forks_drafts_and_preemptions_and_none_leaks(hf):
    acted, answers = Counter(), {}

    def answer_to(prompt):
        if (key := tuple(prompt)) not in answers:
            answers[key] = reference_greedy(hf, prompt, 16 - len(prompt)).token_ids
        return answers[key]

    def guess(token_ids):
        return [int(hf(torch.tensor([token_ids])).logits[0, -1].argmax()), 5][: rng.randint(0, 2)]

    def fork(engine, parent):
        child = lesson(13).fork_with_state(engine, parent)
        acted["fork"] += child.num_computed > 0
        return child

    for seed in range(4):
        rng, requests = random.Random(seed), []
        engine = hybrid_engine(hf, [3, 8][seed % 2], num_blocks=8, block_size=2, guess=guess)
        memory = engine.memory
        for plan in steps_under_traffic(engine, rng, fork, requests, 20):
            for (request, _), (_, states) in zip(plan, engine.model.chunks, strict=True):
                assert states.source not in states.writes.values()
                acted["rejected"] += max(memory.states.get(request) or [0]) > request.num_computed
            acted["preempted"] += len(engine.preempted)
        for request in requests:
            expected = answer_to(request.token_ids[: request.prompt_length])
            assert request.answer == expected[: len(request.answer)]
        while memory.snapshots:
            memory.release(memory.snapshots.popitem()[1])
        assert (memory.pool.num_free, memory.slots.num_free, memory.states) == (8, 200, {})
    assert set(+acted) == {"fork", "rejected", "preempted"}


def test_the_hybrid_models_logits_are_transformers(hf):
    engine, prompt = hybrid_engine(hf, budget=99), random_ids(20)
    request = engine.add(prompt, 1)
    plan = engine.proposer(engine.policy(engine.running, engine.waiting, engine.memory, 99))
    theirs = hf(torch.tensor([prompt])).logits[0, -1:]
    torch.testing.assert_close(engine.forward(plan, [request]), theirs, atol=1e-4, rtol=1e-4)
