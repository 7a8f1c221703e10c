"""The servers that came before paging."""

from functools import partial

import pytest

from minipaged.learn import baselines
from support.lesson_cases import make_case, recomputed


@pytest.fixture(scope="module", params=["llama", "mistral"])
def case(request):
    return make_case(request.param)


@pytest.mark.parametrize(
    "server",
    [baselines.one_at_a_time, partial(baselines.static_batches, batch_size=2)],
    ids=["one at a time", "static batches"],
)
def test_a_baseline_gives_hugging_faces_tokens(case, server):
    model, jobs, expected = case
    assert server(model, jobs).outputs == expected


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
