"""Random arrivals, steps and aborts on a tiny pool."""

import functools
from collections import Counter

from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from harness import as_prompt, harsh_llm
from minipaged import SamplingParams
from tiny import random_ids, tiny_model

SLOTS = 24
MODEL = tiny_model("mistral")
seen = Counter()


def make_params(max_tokens, sampling_seed, scored):
    return SamplingParams(
        temperature=0 if sampling_seed is None else 1,
        seed=sampling_seed,
        max_tokens=max_tokens,
        prompt_logprobs=0 if scored else None,
    )


@functools.cache
def roomy_llm():
    return harsh_llm(MODEL, max_model_len=SLOTS, enable_prefix_caching=False)


@functools.cache
def alone(prompt, *choices):
    roomy_llm().steps.clear()
    return roomy_llm().generate(as_prompt(prompt), make_params(*choices), use_tqdm=False)[0]


class EngineMachine(RuleBasedStateMachine):
    engine = None

    @initialize(
        block_size=st.sampled_from([1, 2, 3, 4, 8]),
        budget=st.sampled_from([64, 9, 4, 2, 1]),
        max_num_seqs=st.sampled_from([8, 3, 1]),
        caching=st.sampled_from([True, True, False]),
    )
    def start(self, block_size, budget, max_num_seqs, caching):
        self.llm = harsh_llm(
            MODEL,
            block_size=block_size,
            num_blocks=SLOTS // block_size,
            max_num_batched_tokens=budget,
            max_num_seqs=max_num_seqs,
            enable_prefix_caching=caching,
        )
        self.engine = self.llm.engine
        self.budget, self.max_num_seqs = budget, max_num_seqs
        self.expected = {}  # of the live requests
        self.arrivals = 0

    @rule(
        stem=st.integers(0, 2),
        stem_length=st.integers(1, 18),
        tail=st.lists(st.integers(0, 2), max_size=5),
        choices=st.tuples(st.integers(1, 20), st.none() | st.integers(0, 3), st.booleans()),
        copies=st.integers(1, 3),
    )
    def arrive(self, stem, stem_length, tail, choices, copies):
        prompt = (*random_ids(stem_length, seed=stem), *tail)
        for _ in range(copies):
            self.arrivals += 1
            self.engine.add_request(str(self.arrivals), as_prompt(prompt), make_params(*choices))
            self.expected[str(self.arrivals)] = alone(prompt, *choices)

    @rule(count=st.integers(1, 8))
    def step(self, count):
        for _ in range(count):
            for output in self.engine.step():
                expected = self.expected[output.request_id]
                tokens, all_tokens = output.outputs[0].token_ids, expected.outputs[0].token_ids
                assert tokens == all_tokens[: len(tokens)]
                assert output.finished == (tokens == all_tokens)
                assert output.prompt_logprobs == expected.prompt_logprobs
                if output.finished:
                    del self.expected[output.request_id]
                    seen["finished"] += 1
            sizes = [end - start for start, end in self.llm.steps[-1]]
            assert all(sizes) and sum(sizes) <= self.budget and len(sizes) <= self.max_num_seqs
            assert sizes or not self.expected  # live requests always make progress
            self.blocks_balance()

    @rule(back=st.integers(0, 6))
    def abort(self, back):
        request_id = str(self.arrivals - back)
        self.engine.abort_request(request_id)
        seen["aborted"] += self.expected.pop(request_id, None) is not None

    @rule()
    def reset_prefix_cache(self):
        self.llm.reset_prefix_cache()

    @invariant()
    def blocks_balance(self):
        scheduler = self.engine.scheduler
        pool, block_size = scheduler.blocks.pool, scheduler.blocks.block_size
        holders = Counter(block for each in scheduler.running for block in each.block_table)
        assert all(pool.reference_count(b) == holders[b] for b in range(pool.num_blocks))
        untouched = range(pool._first_untouched, pool.num_blocks)
        assert sorted([*holders, *pool._empty, *pool._idle, *untouched]) == [
            *range(pool.num_blocks)
        ]
        assert not any(each.block_table for each in scheduler.waiting)
        assert len(scheduler.running) + len(scheduler.waiting) == len(self.expected)
        for each in scheduler.running:
            for block in each.block_table[each.num_computed // block_size :]:  # yet to be written
                assert holders[block] == 1 and block not in scheduler.blocks.cache

    def teardown(self):
        if self.engine is None:
            return
        while self.engine.has_unfinished_requests():
            self.step(1)
        stats = self.engine.stats()
        assert (self.expected, stats.used_blocks) == ({}, 0)
        seen.update(preemptions=stats.preemptions, prefix_hits=stats.prefix_hit_tokens)


def test_no_leak_no_hang_and_no_changed_token():
    limits = settings(max_examples=80, stateful_step_count=30, deadline=None, database=None)
    run_state_machine_as_test(seed(0)(EngineMachine), settings=limits)
    assert min(seen[event] for event in ("finished", "aborted", "preemptions", "prefix_hits")) > 20
