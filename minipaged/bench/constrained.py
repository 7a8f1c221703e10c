"""What a JSON schema costs in throughput: `python -m minipaged.bench.constrained`.

Every case writes the same number of tokens for each prompt, so all run the same forward passes.
The prompts are short, since a prompt needs no mask and would hide the masks' cost.
"""

import statistics
from collections.abc import Iterator
from typing import Any

import typer

from minipaged import LLM, SamplingParams, StructuredOutputsParams
from minipaged.bench.turns import seconds_in_turns
from minipaged.config import DEFAULT_MODEL

ANIMALS = ["cat", "heron", "otter", "camel", "gecko", "bison", "squid", "moth"]
PLACES = ["a farm", "a zoo", "the wild", "a story"]
PROMPTS = [f"A {animal} in {place}, as JSON:" for animal in ANIMALS for place in PLACES]


def record(title: str) -> StructuredOutputsParams:
    """The title makes it a new schema to the cache, and changes no mask."""
    text = {"type": "string", "maxLength": 40}
    properties = {
        "name": text,
        "age": {"type": "integer", "minimum": 0, "maximum": 200},
        "diet": {"enum": ["plants", "meat", "both"]},
        "habits": {"type": "array", "items": text, "minItems": 2, "maxItems": 4},
        "description": {"type": "string"},
    }
    schema = {"type": "object", "title": title, "properties": properties}
    closed = {"required": list(properties), "additionalProperties": False}
    return StructuredOutputsParams(json=schema | closed)


CASES: dict[str, Any] = {  # from (round, prompt) to a constraint
    "no constraint": lambda *_: None,
    "one schema for all": lambda *_: record("shared"),
    "a new schema for each": lambda *numbers: record(str(numbers)),
}


def greedy(max_tokens: int, constraint: StructuredOutputsParams | None) -> SamplingParams:
    return SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, structured_outputs=constraint
    )


def run(llm: LLM, case: str, round_number: int, lengths: list[int]) -> Iterator[None]:
    """It pauses after compiling and queueing, and after each step."""
    for number, (prompt, length) in enumerate(zip(PROMPTS, lengths, strict=True)):
        params = greedy(length, CASES[case](round_number, number))
        llm.engine.add_request(str(number), prompt, params)
    while llm.engine.has_unfinished_requests():
        yield
        for result in llm.engine.step():
            expected = lengths[int(result.request_id)]
            if result.finished and len(result.outputs[0].token_ids) != expected:
                raise ValueError(f"An answer with {case} has another length.")


def main(model: str = DEFAULT_MODEL, repeats: int = 5, quantization: str | None = None) -> None:
    options = {"quantization": quantization, "enable_prefix_caching": False, "num_blocks": 512}
    llms = {case: LLM(model, max_model_len=512, **options) for case in CASES}
    for llm in llms.values():  # a warm-up, which also finds the answers' lengths
        results = llm.generate(PROMPTS, greedy(96, record("warm-up")), use_tqdm=False)
    lengths = [len(result.outputs[0].token_ids) for result in results]
    rounds = [
        seconds_in_turns({case: run(llm, case, number, lengths) for case, llm in llms.items()})
        for number in range(repeats)
    ]
    print(f"{len(PROMPTS)} requests, {sum(lengths):,} output tokens; medians of {repeats} rounds:")
    for case in CASES:
        speed = statistics.median(sum(lengths) / seconds[case] for seconds in rounds)
        shares = sorted(seconds["no constraint"] / seconds[case] for seconds in rounds)
        share = f"{statistics.median(shares):.1%} ({shares[0]:.1%} to {shares[-1]:.1%})"
        print(f"{case:<24}{speed:>8.1f} tokens/s  {share}")


if __name__ == "__main__":
    typer.run(main)
