"""Latency and memory of a small deployment: `python -m minipaged.bench.chatting MODEL`.

Eight users each take three turns. A turn sends the whole conversation again, with 24 new tokens,
and gets 48 back. Users think for ten seconds on average before each turn.
"""

import asyncio
import random
import time
from contextlib import closing
from itertools import pairwise

import numpy as np
import typer

from minipaged.api.async_llm import AsyncLLM
from minipaged.loading.pretrained import Pretrained
from minipaged.sampling.params import SamplingParams
from minipaged_kernels.machine import peak_memory

TURNS, SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 3, 64, 24, 48


async def chat(llm: AsyncLLM, user: int, thinking: float) -> list[list[float]]:
    """For each turn: when it was sent, and when each token came."""
    rng, vocabulary = random.Random(user), range(llm.validator.vocab_size)
    history, turns = random.Random("system").choices(vocabulary, k=SYSTEM_TOKENS), []
    params = SamplingParams(top_p=0.9, seed=user, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    for _ in range(TURNS):
        await asyncio.sleep(thinking * rng.expovariate(1))
        history += rng.choices(vocabulary, k=QUESTION_TOKENS)
        times = [time.perf_counter()]
        async for result in llm.generate({"prompt_token_ids": history}, params):
            answer = result.outputs[0].token_ids
            times.append(time.perf_counter())
        history += answer
        turns.append(times)
    return turns


def main(model: str, users: int = 8, thinking: float = 10) -> None:
    async def everyone() -> list[list[float]]:
        chats = await asyncio.gather(*(chat(llm, user, thinking) for user in range(users)))
        return [turn for turns in chats for turn in turns]

    checkpoint = Pretrained.open(model, None, False).stored_bytes()
    start = time.perf_counter()
    with closing(AsyncLLM(model, skip_tokenizer_init=True)) as llm:
        print(f"Loaded {checkpoint / 1e9:.2f} GB in {time.perf_counter() - start:.1f} s.")
        turns, stats = asyncio.run(everyone()), llm.stats()
        pool = llm.shared.engine.scheduler.blocks.pool.num_touched * stats.bytes_per_block
    for name, seconds in {
        "First token": [times[1] - times[0] for times in turns],
        "Between tokens": [b - a for times in turns for a, b in pairwise(times[1:])],
    }.items():
        median, worst = 1000 * np.percentile(seconds, [50, 99])
        print(f"{name}: median {median:,.0f} ms, 99th percentile {worst:,.0f} ms.")
    peak = peak_memory()
    print(
        f"Peak memory: {peak / 1e9:.2f} GB, which is {pool / 1e9:.2f} GB of pool and "
        f"{(peak - pool) / checkpoint:.2f} times the checkpoint."
    )


if __name__ == "__main__":
    typer.run(main)
