"""What a JSON schema costs in throughput: `python -m minipaged.bench.constrained`.

Every case writes the same number of tokens for each prompt, so all run the same forward passes.
The prompts are short, since a prompt needs no mask and would hide the masks' cost.
"""

import statistics
import time
from typing import Any

import typer

from minipaged import LLM, SamplingParams, StructuredOutputsParams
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


def answer_lengths(llm: LLM, params: list[SamplingParams]) -> list[int]:
    results = llm.generate(PROMPTS, params, use_tqdm=False)
    return [len(result.outputs[0].token_ids) for result in results]


def tokens_per_second(llm: LLM, case: str, round_number: int, lengths: list[int]) -> float:
    start = time.perf_counter()  # compiling is included
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=length,
            ignore_eos=True,
            structured_outputs=CASES[case](round_number, number),
        )
        for number, length in enumerate(lengths)
    ]
    if answer_lengths(llm, params) != lengths:
        raise ValueError(f"The answers with {case} have other lengths.")
    return sum(lengths) / (time.perf_counter() - start)


def main(model: str = DEFAULT_MODEL, repeats: int = 7, quantization: str | None = None) -> None:
    speeds: dict[str, list[float]] = {case: [] for case in CASES}
    with LLM(model, quantization=quantization, enable_prefix_caching=False) as llm:
        schema = record("warm-up")
        first = SamplingParams(
            temperature=0, max_tokens=96, ignore_eos=True, structured_outputs=schema
        )
        lengths = answer_lengths(llm, [first] * len(PROMPTS))
        for round_number in range(repeats):
            for case in CASES:
                speeds[case].append(tokens_per_second(llm, case, round_number, lengths))
    print(f"{len(PROMPTS)} requests, {sum(lengths):,} output tokens; medians of {repeats} rounds:")
    for case, runs in speeds.items():
        shares = [run / free for run, free in zip(runs, speeds["no constraint"], strict=True)]
        print(
            f"{case:<24}{statistics.median(runs):>8.1f} tokens/s{statistics.median(shares):>7.1%}"
        )


if __name__ == "__main__":
    typer.run(main)
