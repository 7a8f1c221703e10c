"""Python's time for a decode step, with no model: `python -m minipaged.bench.overhead`.

The forward pass and the drawing of tokens are replaced by functions that return at once. What is
left is the work that no kernel can speed up, and that a fast GPU would wait for.
"""

import random
import statistics
import time
from typing import Any

import numpy as np
import typer

from minipaged import LLM, SamplingParams
from minipaged.bench.shapes import decoder
from minipaged.config import DEFAULT_MODEL

HIDDEN = 16
CASES: dict[str, tuple[bool, dict[str, Any]]] = {  # whether there is text, and sampling options
    "token ids": (False, {}),
    "text": (True, {}),
    "text and a repetition penalty": (True, {"repetition_penalty": 1.1}),
}


def without_a_model(tokenizer: Any, has_text: bool, sequences: int, length: int) -> LLM:
    from transformers import AutoConfig, AutoModelForCausalLM

    vocab_size, rng = len(tokenizer), random.Random(0)
    settings = decoder("llama", 1, HIDDEN, HIDDEN, 1, 1, vocab_size=vocab_size)
    llm = LLM(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)),
        tokenizer=tokenizer if has_text else None,
        skip_tokenizer_init=not has_text,
        device="cpu",
        enforce_eager=True,
        max_num_seqs=sequences,
        max_num_batched_tokens=sequences * length,
    )
    model: Any = llm.engine.runner.model
    logits = np.ones((sequences, vocab_size), np.float32)
    model.forward = lambda batch, caches: np.empty((len(batch.token_ids), HIDDEN), np.float32)
    model.head = lambda hidden: logits[: len(hidden)]
    model.backend.sample = lambda logits, draws: rng.choices(range(vocab_size), k=len(draws))
    return llm


def step_seconds(tokenizer: Any, case: str, sequences: int, length: int, steps: int) -> list[float]:
    """Each sequence is a call of its own, as behind a server."""
    has_text, options = CASES[case]
    params = SamplingParams(seed=0, max_tokens=steps + 2, ignore_eos=True, **options)
    rng, seconds = random.Random(1), []
    with without_a_model(tokenizer, has_text, sequences, length) as llm:
        for number in range(sequences):
            prompt = {"prompt_token_ids": rng.choices(range(len(tokenizer)), k=length)}
            llm.engine.add_request(str(number), prompt, params)
        llm.engine.step()  # the prompts
        for _ in range(steps):
            start = time.perf_counter()
            outputs = llm.engine.step()
            seconds.append(time.perf_counter() - start)
            if len(outputs) != sequences:
                raise ValueError(f"Only {len(outputs)} of {sequences} sequences ran in a step.")
    return seconds


def main(
    tokenizer: str = DEFAULT_MODEL, sequences: int = 256, length: int = 1000, steps: int = 100
) -> None:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(tokenizer)
    print(f"Milliseconds for a step of {sequences} sequences, after prompts of {length:,} tokens:")
    print(f"{'':<32}{'median':>8}{'mean':>8}")
    for case in CASES:
        seconds = step_seconds(loaded, case, sequences, length, steps)
        median, mean = 1000 * statistics.median(seconds), 1000 * statistics.fmean(seconds)
        print(f"{case:<32}{median:>8.2f}{mean:>8.2f}")


if __name__ == "__main__":
    typer.run(main)
