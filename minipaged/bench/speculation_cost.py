"""What n-gram speculation costs where it cannot help: `python -m minipaged.bench.speculation_cost`.

Greedy answers to random token ids tend to loop, which a lookup predicts. So `mixed` is also run
with sampling. The last case is the worst: there is always a match, and it is always wrong.
"""

import statistics
from collections.abc import Iterator
from typing import Any

import typer

from minipaged import LLM, SamplingParams
from minipaged.bench.turns import seconds_in_turns
from minipaged.bench.workloads import WORKLOADS
from minipaged.config import DEFAULT_MODEL

Requests = list[tuple[list[int], SamplingParams]]

MISLEADING_LENGTH, MISLEADING_MATCH = 192, 3


def mixed(llm: LLM, temperature: float) -> Requests:
    jobs = WORKLOADS["mixed"].jobs(llm.engine.validator.vocab_size, seed=0)
    sampling: dict[str, Any] = {"temperature": temperature, "seed": 0, "ignore_eos": True}
    return [(prompt, SamplingParams(max_tokens=length, **sampling)) for prompt, length in jobs]


def never_right(llm: LLM) -> Requests:
    """At this temperature all tokens are equally likely, so the prompt's words change no draw.

    That lets the prompt hold every few tokens of the answer, each time followed by a wrong one.
    """
    params = SamplingParams(temperature=1e30, seed=0, max_tokens=MISLEADING_LENGTH, ignore_eos=True)
    spans = [slice(max(0, end - MISLEADING_MATCH), end) for end in range(MISLEADING_LENGTH, 0, -1)]
    blank = [0] * sum(span.stop - span.start + 1 for span in spans)
    answer = llm.generate({"prompt_token_ids": blank}, params, use_tqdm=False)[0].outputs[0]
    return [([token_id for span in spans for token_id in [*answer.token_ids[span], 0]], params)]


def queue(llm: LLM, requests: Requests) -> None:
    """A lone request's prompt is computed here, untimed, since it would hide the drafts' cost."""
    llm.reset_prefix_cache()
    for number, (prompt, params) in enumerate(requests):
        llm.engine.add_request(str(number), {"prompt_token_ids": prompt}, params)
    while len(requests) == 1 and not llm.engine.step():
        pass


def steps(llm: LLM) -> Iterator[None]:
    while llm.engine.has_unfinished_requests():
        llm.engine.step()
        yield


def main(model: str = DEFAULT_MODEL, repeats: int = 5, quantization: str | None = None) -> None:
    configs = {"off": None, "on": {"method": "ngram"}}
    llms = {
        name: LLM(model, quantization=quantization, speculative_config=config)
        for name, config in configs.items()
    }
    cases = {
        "mixed, greedy": mixed(llms["off"], temperature=0),
        "mixed, temperature 1": mixed(llms["off"], temperature=1),
        "one user, never right": never_right(llms["off"]),
    }
    print(f"Speed with n-gram speculation, as a share of that without; {repeats} rounds:")
    for case, requests in cases.items():
        before, shares = llms["on"].engine.stats(), []
        for _ in range(repeats):
            for llm in llms.values():
                queue(llm, requests)
            seconds = seconds_in_turns({name: steps(llm) for name, llm in llms.items()})
            shares.append(seconds["off"] / seconds["on"])
        after = llms["on"].engine.stats()
        accepted = (after.accepted_tokens - before.accepted_tokens) // repeats
        drafted = (after.draft_tokens - before.draft_tokens) // repeats
        share = f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
        print(f"{case:<24}{share}, {accepted:,} of {drafted:,} draft tokens accepted")


if __name__ == "__main__":
    typer.run(main)
