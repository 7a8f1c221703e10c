"""Random calls, large and small, with forks, beam searches, steps and aborts on a tiny pool."""

import functools
from collections import Counter

import pytest
import torch
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from minipaged import BeamSearchParams, SamplingParams
from minipaged.engine.scheduler import Scheduler
from minipaged.memory.layout import NO_BLOCK, held_blocks, tables_of
from minipaged.runner.placement import place_layers
from support.harness import as_prompt, harsh_llm
from support.kernel_checks import fill_with_nan
from support.speculating import Scripted, with_free_rows
from support.tiny import random_ids, tiny_model

SLOTS = 24
COUNTERS = ("preemptions", "swaps", "copies", "prefix_hit_tokens")
EVENTS = ("finished", "searched", "aborted", "paused", "outlasted a flood", *COUNTERS)
LONGEST_STALL = 3 * SLOTS  # steps in which no sequence gets logits
# LFM3 has all three kinds of memory. Its window and its state are a few blocks here.
SMALLER = {"lfm3": {"sliding_window": 5, "conv_L_cache": 3}, "mistral": {"sliding_window": 4}}
SMALLER["qwen3_5_text"] = {"linear_num_value_heads": 2, "linear_value_head_dim": 4}
seen = Counter()

prompts = st.builds(
    lambda stem, length, tail: (*random_ids(length, seed=stem), *tail),
    st.integers(0, 2),
    st.integers(1, 18),
    st.lists(st.integers(0, 2), max_size=5),
)


def make_params(max_tokens, sampling_seed, scored, n):
    return SamplingParams(
        n=n,
        temperature=0 if sampling_seed is None else 1,
        seed=sampling_seed,
        max_tokens=max_tokens,
        prompt_logprobs=0 if scored else None,
    )


@functools.cache
def model_of(family):
    model = tiny_model(family, **SMALLER.get(family, {}))
    model.generation_config.eos_token_id = [*range(12)]
    return model


@functools.cache
def roomy_llm(family):
    return harsh_llm(model_of(family), max_model_len=SLOTS, enable_prefix_caching=False)


@functools.lru_cache(1000)
def alone(family, prompt, *choices):
    roomy_llm(family).steps.clear()
    return roomy_llm(family).generate(as_prompt(prompt), make_params(*choices), use_tqdm=False)[0]


def assert_balanced(pool, tables):
    holders = Counter(block for table in tables for block in table)
    assert all(pool.reference_count(b) == holders[b] for b in range(pool.num_blocks))
    untouched = range(pool.num_touched, pool.num_blocks)
    assert sorted([*holders, *pool._empty, *pool._idle, *untouched]) == [*range(pool.num_blocks)]


def answers_behind(branch):
    """Until its prompt is computed, one sequence stands for all of a request's samples or beams."""
    params = branch.request.params
    return 1 if branch.num_generated else getattr(params, "n", None) or params.beam_width


class EngineMachine(RuleBasedStateMachine):
    engine, family = None, "llama"

    @initialize(
        block_size=st.sampled_from([1, 2, 3, 4, 8]),
        budget=st.sampled_from([64, 9, 4, 2, 1]),
        max_num_seqs=st.sampled_from([8, 3, 1]),
        caching=st.sampled_from([True, True, False]),
        host_slots=st.sampled_from([96, 16, None]),
    )
    def start(self, block_size, budget, max_num_seqs, caching, host_slots):
        self.model, shape = model_of(self.family), roomy_llm(self.family).engine.runner.model.shape
        self.layout, block_bytes, _ = place_layers(shape, torch.float32, block_size, SLOTS, budget)
        needed = self.layout.blocks_needed(SLOTS)  # so one longest sequence just fits
        host_bytes = (host_slots or 0) * needed // SLOTS * block_bytes
        swap = {"preemption_mode": "swap", "swap_space": host_bytes / 2**30}
        self.llm = self.make_llm(
            block_size=block_size,
            num_blocks=-(-needed // len(self.layout.windows)),
            max_model_len=SLOTS,
            max_num_batched_tokens=budget,
            max_num_seqs=max_num_seqs,
            enable_prefix_caching=caching,
            **swap if host_slots else {},
        )
        self.engine = self.llm.engine
        self.check_every_pass()
        self.engine.listeners.append(self.calls_got_equal_shares)
        self.budget, self.max_num_seqs = budget, max_num_seqs
        self.expected = {}  # of the live requests
        self.searches = {}
        self.call_of = {}  # by request id; the calls are numbered in order of arrival
        self.large_calls = set()
        self.arrivals = self.stall = 0
        self.caching = caching

    def make_llm(self, **options):
        return harsh_llm(self.model, **options)

    @rule(
        prompt=prompts,
        choices=st.tuples(
            st.integers(1, 20), st.none() | st.integers(0, 3), st.booleans(), st.integers(1, 4)
        ),
        copies=st.integers(1, 2),
    )
    def arrive(self, prompt, choices, copies):
        for _ in range(copies):
            self.add_call([prompt], choices)

    @rule(
        prompts=st.lists(prompts, min_size=1, max_size=5),
        choices=st.tuples(st.integers(1, 8), st.integers(0, 3), st.just(False), st.integers(1, 12)),
    )
    def arrive_as_one_call(self, prompts, choices):
        self.add_call(prompts, choices)

    def next_call(self):
        return self.arrivals + 1

    def add_call(self, prompts, choices):
        call = self.next_call()
        for prompt in prompts:
            self.arrivals += 1
            name, params = str(self.arrivals), make_params(*choices)
            request = self.engine.validator.make_request(name, as_prompt(prompt), params)
            self.engine.enqueue(request, call)
            self.expected[name], self.call_of[name] = alone(self.family, prompt, *choices), call
        if len(prompts) * params.n > 1:
            self.large_calls.add(call)

    @precondition(lambda self: self.expected)
    @rule(length=st.integers(1, 12))
    def flood(self, length):
        """The oldest request ends even though new calls never stop coming."""
        oldest, first_of_flood = next(iter(self.expected)), self.arrivals + 1
        for _ in range(20_000):
            if oldest not in self.expected:
                break
            if sum(int(name) >= first_of_flood for name in self.expected) < 3:
                self.add_call([tuple(random_ids(length, self.arrivals % 5))], (3, None, False, 1))
            self.step(1)
        assert oldest not in self.expected
        seen["outlasted a flood"] += 1

    @rule(prompt=prompts, width=st.integers(1, 4), max_tokens=st.integers(1, 8))
    def search(self, prompt, width, max_tokens):
        call = self.next_call()
        self.arrivals += 1
        name, params = str(self.arrivals), BeamSearchParams(beam_width=width, max_tokens=max_tokens)
        self.searches[name] = self.engine.validator.make_beam_request(
            name, as_prompt(prompt), params
        )
        self.engine.enqueue(self.searches[name], call)
        self.call_of[name] = call
        if width > 1:
            self.large_calls.add(call)
        roomy_llm(self.family).steps.clear()
        (self.expected[name],) = roomy_llm(self.family).beam_search(as_prompt(prompt), params)

    @rule(count=st.integers(1, 8))
    def step(self, count):
        for _ in range(count):
            had_work, before = bool(self.expected), self.engine.stats()
            self.llm.steps.clear()
            self.note_who_has_work()
            for output in self.engine.step():
                self.check(output)
            sizes = [end - start for start, end in self.llm.steps[-1]]
            assert all(sizes) and sum(sizes) <= self.budget and len(sizes) <= self.max_num_seqs
            assert bool(sizes) == had_work  # live requests always make progress
            if had_work and self.engine.stats().preemptions == before.preemptions:
                self.nobody_waits_for_blocks_behind_a_larger_call()
            seen["steps"] += had_work
            self.blocks_balance()

    def note_who_has_work(self):
        calls = sorted({self.call_of[name] for name in self.expected})
        self.active = calls[: min(self.max_num_seqs, self.budget)]
        self.holding, self.ready, self.seats_of = Counter(), [], {}
        self.length_of = {sequence: len(sequence) for sequence in self.engine.branches}
        for sequence, branch in self.engine.branches.items():
            call = self.call_of[branch.request.request_id]
            self.holding[call] += bool(sequence.block_table)
            self.seats_of[sequence] = call, answers_behind(branch)
            if sequence.block_table and not sequence.is_held:
                self.ready.append(sequence)

    def calls_got_equal_shares(self, event):
        """A call with a paused sequence has its share, and nothing that it could use is left."""
        self.seats, self.tokens = Counter(), Counter()
        for chunk in event.chunks:
            call, answers = self.seats_of[chunk.sequence]
            self.seats[call] += answers
            self.tokens[call] += len(chunk) - len(chunk.draft_ids)
        assert sum(map(len, event.chunks)) <= self.budget
        assert set(self.tokens) <= set(self.active)
        if self.tokens.total() < self.budget:
            assert all(c.end - len(c.draft_ids) == self.length_of[c.sequence] for c in event.chunks)
        is_spent = self.tokens.total() == self.budget or self.seats.total() >= self.max_num_seqs
        ran = {chunk.sequence for chunk in event.chunks}
        for sequence in self.ready:
            if sequence not in ran and sequence.block_table:
                call = self.seats_of[sequence][0]
                assert call in self.large_calls and self.tokens[call] > 0
                has_seats = self.seats[call] >= self.max_num_seqs // len(self.active)
                assert has_seats or self.tokens[call] >= self.budget // len(self.active)
                assert is_spent or self.could_not_grow()
                seen["paused"] += 1
        self.stall = 0 if event.advanced else self.stall + 1
        assert self.stall < LONGEST_STALL

    def could_not_grow(self):
        """By now, a hybrid's commit has given blocks back."""
        return self.layout.is_hybrid or self.engine.scheduler.blocks.pool.num_free == 0

    def nobody_waits_for_blocks_behind_a_larger_call(self):
        """Unless it would not fit even beside one sequence of each call.

        Other reasons to wait are a prefix on its way, and an earlier call of one sequence.
        """
        left_out = [call for call in self.active if not self.holding[call] + self.tokens[call]]
        if not self.caching and left_out and self.large_calls.issuperset(left_out):
            assert (
                max(self.holding.values()) <= 1
                or self.most_needed() > self.engine.stats().num_blocks
            )

    def most_needed(self):
        """Blocks for the longest sequence of each call with blocks, and the longest of the rest."""
        longest = Counter()
        for sequence, length in self.length_of.items():
            call = self.seats_of[sequence][0]
            key = call if self.holding[call] + self.tokens[call] else "waiting"
            longest[key] = max(longest[key], self.layout.blocks_needed(length))
        return longest.total()

    @invariant()
    def every_answer_is_seated_or_waiting(self):
        stats = self.engine.stats()
        assert stats.running <= self.max_num_seqs
        answers = sum(map(answers_behind, self.engine.branches.values()))
        assert stats.running + stats.waiting == answers

    def check(self, output):
        expected = self.expected[output.request_id]
        if search := self.searches.get(output.request_id):
            assert not output.finished or search.result() == expected
        else:
            for ours, whole in zip(output.outputs, expected.outputs, strict=True):
                assert ours.token_ids == whole.token_ids[: len(ours.token_ids)]
            assert output.finished == (output.outputs == expected.outputs)
            assert output.prompt_logprobs == expected.prompt_logprobs
        if output.finished:
            del self.expected[output.request_id]
            seen["searched" if search else "finished"] += 1

    @rule(back=st.integers(0, 6))
    def abort(self, back):
        request_id = str(self.arrivals - back)
        self.engine.abort_request(request_id)
        seen["aborted"] += self.expected.pop(request_id, None) is not None

    @rule()
    def reset_prefix_cache(self):
        self.llm.reset_prefix_cache()

    def check_every_pass(self):
        """Nothing that is shared or cached is written, nor the state that is read."""
        runner, blocks = self.engine.runner, self.engine.scheduler.blocks
        run, size = runner.run, blocks.block_size

        def checked_run(chunks):
            for chunk in chunks:
                sequence, logical = (
                    chunk.sequence,
                    slice(chunk.start // size, -(-chunk.end // size)),
                )
                written = [block for table in tables_of(sequence) for block in table[logical]]
                written += [
                    b for at, state in sequence.states.items() if at > chunk.start for b in state
                ]
                assert all(blocks.pool.reference_count(block) == 1 for block in written)
                assert not any(block in blocks.cache for block in written)
                assert all(map(blocks.pool.reference_count, self.layout.computed_blocks(sequence)))
            # Whatever has been given back is poisoned, so that reading it would change a token.
            for array in runner.mover.pools if self.layout.is_hybrid else ():
                for block in blocks.pool._empty:
                    fill_with_nan(array[block])
            return run(chunks)

        runner.run = checked_run

    @invariant()
    def blocks_balance(self):
        scheduler, blocks = self.engine.scheduler, self.engine.scheduler.blocks
        assert_balanced(blocks.pool, map(held_blocks, scheduler.running))
        if hasattr(blocks, "host"):
            assert_balanced(blocks.host, map(blocks.host_table, scheduler.waiting))
        assert not any(map(held_blocks, scheduler.waiting))
        assert all(block in blocks.cache for block in blocks.pool._idle)
        live = [self.engine.branches[each] for each in [*scheduler.running, *scheduler.waiting]]
        assert {choice.request.request_id for choice in live} == set(self.expected)
        assert len(live) == len(self.engine.branches)
        for each in scheduler.running:
            for window, table in zip(self.layout.windows, tables_of(each), strict=True):
                unwritten = table[each.num_computed // blocks.block_size :]
                assert not any(block in blocks.cache for block in unwritten)
                assert (len(table) - 1) * blocks.block_size < len(each)
                outgrown = self.layout.first_needed(window, each.num_computed)
                assert table.count(NO_BLOCK) == outgrown and NO_BLOCK not in table[outgrown:]
                seen["outgrown"] += outgrown > 0
            assert len(held_blocks(each)) <= self.layout.blocks_needed(len(each))

    def teardown(self):
        if self.engine is None:
            return
        while self.engine.has_unfinished_requests():
            self.step(1)
        stats = self.engine.stats()
        assert (self.expected, stats.used_blocks) == ({}, 0)
        assert not getattr(self.engine.scheduler.blocks, "progress", None)
        seen.update({name: getattr(stats, name) for name in COUNTERS})


class OneCallMachine(EngineMachine):
    """Everything arrives as part of one call, so the plain scheduler does all the work."""

    def next_call(self):
        self.large_calls.add(0)
        return 0

    @invariant()
    def the_scheduler_is_plain(self):
        assert type(self.engine.scheduler) is Scheduler


class SpeculatingMachine(EngineMachine):
    """The expected answers still come from an engine that does not speculate."""

    proposer = None

    def make_llm(self, **options):
        config = {"model": self.model} if self.proposer == "draft model" else {"method": "ngram"}
        if self.layout.state_blocks:  # or a draft model's smaller blocks would not hold its states
            options["kv_cache_dtype"] = "float32"
        llm = with_free_rows(harsh_llm(self.model, speculative_config=config, **options))
        self.speculator = llm.engine.speculator
        if self.proposer != "draft model":
            self.speculator.proposers = [Scripted(self.expected_tokens, self.proposer)]
        return llm

    def expected_tokens(self, choice):
        return self.expected[choice.request.request_id].outputs[choice.index].token_ids

    @invariant()
    def the_draft_models_blocks_balance(self):
        if self.proposer == "draft model":
            model = self.speculator.proposers[-1]
            assert_balanced(model.blocks.pool, map(held_blocks, model.followers.values()))
            assert set(model.followers) <= set(self.engine.branches)
        assert set(self.speculator.acceptance) <= set(self.engine.branches)

    def teardown(self):
        super().teardown()
        if self.engine:
            self.the_draft_models_blocks_balance()
            stats = self.engine.stats()
            seen["accepted"] += stats.accepted_tokens
            seen["rejected"] += stats.draft_tokens - stats.accepted_tokens


def speculating_with(proposer, family="llama"):
    return type("Machine", (SpeculatingMachine,), {"proposer": proposer, "family": family})


def running(family):
    return type("Machine", (EngineMachine,), {"family": family})


def run_machine(examples, random_seed, machine=EngineMachine):
    limits = settings(max_examples=examples, stateful_step_count=30, deadline=None, database=None)
    limits = settings(limits, phases=[Phase.generate])  # shrinking a failure takes many minutes
    run_state_machine_as_test(seed(random_seed)(machine), settings=limits)


def test_no_leak_no_hang_and_no_changed_token():
    seen.clear()
    run_machine(60, random_seed=0)
    assert min(seen[event] for event in EVENTS) > 20, seen


def test_nor_within_one_call():
    seen.clear()
    run_machine(20, random_seed=0, machine=OneCallMachine)
    assert min(seen[event] for event in EVENTS) > 0, seen


@pytest.mark.parametrize("proposer", ["right", "wrong", "random", "draft model"])
def test_nor_with_speculation(proposer):
    seen.clear()
    run_machine(15, random_seed=1, machine=speculating_with(proposer))
    assert min(seen[event] for event in EVENTS) > 0, seen
    assert seen["accepted"] == 0 if proposer == "wrong" else seen["accepted"] > 50, seen
    assert seen["rejected"] == 0 if proposer == "right" else seen["rejected"] > 10, seen


@pytest.mark.parametrize(
    "machine",
    [
        running("lfm3"),
        running("mistral"),
        speculating_with("random", "lfm3"),
        speculating_with("draft model", "lfm3"),
    ],
    ids=["all three", "windows alone", "with drafts", "with a draft model"],
)
def test_nor_with_windows_and_states(machine):
    seen.clear()
    run_machine(15, random_seed=2, machine=machine)
    drafts = ("accepted", "rejected") if issubclass(machine, SpeculatingMachine) else ()
    assert min(seen[event] for event in (*EVENTS, "outgrown", *drafts)) > 0, seen


@pytest.mark.soak
@pytest.mark.parametrize("family", ["lfm3", "mistral", "qwen3_5_text", "gemma4_text"])
def test_many_steps_with_windows_and_states(family):
    seen.clear()
    while seen["steps"] < 50_000:
        for machine in (
            running(family),
            *(speculating_with(p, family) for p in ("random", "draft model")),
        ):
            run_machine(30, random_seed=3 + seen["steps"], machine=machine)
    print(dict(seen))
    assert min(seen[event] for event in (*EVENTS, "accepted", "rejected")) > 20, seen


@pytest.mark.soak
@pytest.mark.parametrize("proposer", ["random", "draft model"])
def test_many_steps_with_speculation(proposer):
    seen.clear()
    while seen["steps"] < 100_000:
        run_machine(100, random_seed=2 + seen["steps"], machine=speculating_with(proposer))
    print(dict(seen))
    assert min(seen[event] for event in (*EVENTS, "accepted", "rejected")) > 20, seen


@pytest.mark.soak
def test_a_million_steps():
    seen.clear()
    while seen["steps"] < 1_000_000:
        run_machine(100, random_seed=1 + seen["steps"])
        run_machine(20, random_seed=1 + seen["steps"], machine=OneCallMachine)
    print(dict(seen))
    assert min(seen[event] for event in EVENTS) > 200, seen
