"""The parts of a step: execute changes nothing, and commit takes one or more tokens."""

import pytest
import torch

from minipaged import SamplingParams
from minipaged.engine.executor import StepResult, execute
from minipaged.parity import reference_greedy
from minipaged.sampling.sampler import Sample, SamplingRow, sample
from minipaged.sequence import Chunk
from minipaged_kernels.reference import ReferenceBackend
from support.harness import as_prompt, drain, greedy, harsh_llm
from support.tiny import random_ids, tiny_model

PROMPT = random_ids(9)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def test_a_step_can_be_executed_twice(model):
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 1}
    params = SamplingParams(n=2, seed=0, max_tokens=6, logprobs=1, prompt_logprobs=1, **penalties)
    (expected,) = harsh_llm(model).generate(as_prompt(PROMPT), params)
    engine = harsh_llm(model, max_num_batched_tokens=4).engine
    engine.add_request(expected.request_id, as_prompt(PROMPT), params)
    while engine.requests:
        chunks = engine._schedule()
        first, second = (execute(chunks, engine.branches, engine.runner, 8) for _ in range(2))
        assert first == second
        engine._commit(chunks, second)
    assert engine.step() == [expected]


def commit_several(engine, tokens, num_computed):
    """As if the step had also computed guesses at the next tokens, and these had been drawn."""
    (chunk,) = engine.scheduler.schedule()
    sequence, known = chunk.sequence, len(chunk.sequence)
    sequence.token_ids += [*tokens[:-1], 0, 0, 0, 0][: num_computed - known]
    assert engine.scheduler.blocks.grow(sequence)
    chunk = Chunk(sequence, chunk.start, num_computed, tuple(sequence.token_ids[known:]))
    del sequence.token_ids[known:]
    engine.runner.run([chunk])
    samples = {engine.branches[sequence]: [*map(Sample, tokens)]}
    engine._commit([chunk], StepResult({}, samples))
    return sequence


def test_only_accepted_tokens_count_as_computed(model):
    expected = reference_greedy(model, PROMPT, 12).token_ids
    engine = harsh_llm(model, block_size=7).engine
    engine.add_request("a", as_prompt(PROMPT), greedy(12))
    sequence = commit_several(engine, expected[:3], num_computed=14)
    assert (len(sequence), sequence.num_computed, len(sequence.prefix_ids)) == (12, 11, 1)
    assert drain(engine)["a"].outputs[0].token_ids == expected


@pytest.mark.parametrize(
    ("options", "kept", "reason"), [({"stop_token_ids": [3]}, 3, "stop"), ({}, 5, "length")]
)
def test_tokens_after_the_end_are_dropped(model, options, kept, reason):
    engine = harsh_llm(model).engine
    engine.add_request("a", as_prompt(PROMPT), greedy(5, **options))
    commit_several(engine, [1, 2, 3, 4, 5, 6], num_computed=14)
    (output,) = drain(engine)["a"].outputs
    assert (output.token_ids, output.finish_reason) == ([1, 2, 3, 4, 5][:kept], reason)
    assert engine.stats().used_blocks == 0


def test_the_sampler_needs_only_plain_rows(monkeypatch):
    def row(logprobs=None, **more):
        return SamplingRow(greedy(1, logprobs=logprobs), [0], None, 1, 0, 0, **more)

    shapes, log_softmax = [], torch.Tensor.log_softmax
    monkeypatch.setattr(
        torch.Tensor, "log_softmax", lambda x, dim: shapes.append(x.shape) or log_softmax(x, dim)
    )
    rows = [row(), row(0, banned=[3]), row(bitmask=bytes([0b0011])), row(bitmask=bytes([0]))]
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    *drawn, failed = sample(rows, torch.arange(4.0).repeat(4, 1), backend)
    assert [each.token_id for each in drawn] == [3, 2, 1] and "ruled out" in str(failed.error)
    assert [each.logprobs and each.logprobs[2].rank for each in drawn] == [None, 2, None]
    assert shapes == [(1, 4)], "only the row that asks pays for logprobs"


def test_a_listener_that_raises_does_not_lengthen_an_answer(model):
    engine = harsh_llm(model).engine
    engine.listeners.append(lambda _: 1 / 0)
    engine.add_request("a", as_prompt(PROMPT), greedy(2))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            engine.step()
    (result,) = engine.step()
    assert result.outputs[0].token_ids == reference_greedy(model, PROMPT, 2).token_ids
    assert engine.stats().used_blocks == 0 and not engine.has_unfinished_requests()


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_preempted_request_with_prompt_logprobs_goes_on_where_it_was(length):
    model, prompt = tiny_model("llama"), random_ids(length)
    llm = harsh_llm(model, num_blocks=8, block_size=4)
    prompts = [as_prompt([1, 2, 3]), as_prompt(prompt)]
    _, result = llm.generate(prompts, [greedy(20), greedy(20, prompt_logprobs=1)], use_tqdm=False)
    assert llm.engine.stats().preemptions > 0
    assert result.outputs[0].token_ids == reference_greedy(model, prompt, 20).token_ids
    assert len(result.prompt_logprobs) == length
