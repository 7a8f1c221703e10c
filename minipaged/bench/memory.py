"""Memory while loading, and for one long request: `python -m minipaged.bench.memory MODEL`."""

import random

import typer

from minipaged.api.llm import LLM
from minipaged.loading.pretrained import Pretrained
from minipaged.models.base import ModelShape
from minipaged.models.layer_memory import KV, State
from minipaged.sampling.params import SamplingParams
from minipaged_kernels.machine import peak_memory

ANSWER = 64


def needed_bytes(shape: ModelShape, tokens: int, kv_itemsize: int) -> int:
    """What the layers would keep, with no blocks and no step in progress."""
    total = sum(4 * each.floats for each in shape.memories if isinstance(each, State))
    for kv in shape.memories:
        if isinstance(kv, KV):
            total += 2 * kv.kv_heads * kv.head_size * kv_itemsize * min(tokens, kv.window or tokens)
    return total


def main(model: str, tokens: int = 0) -> None:
    """With --tokens, it also runs one request of that length. The kernels must be compiled."""
    pretrained = Pretrained.open(model, None, trust_remote_code=False)
    llm = LLM(pretrained, device="cpu", skip_tokenizer_init=True)
    loaded, stored = peak_memory(), pretrained.stored_bytes()
    print(f"Loading {stored / 1e9:.2f} GB of weights peaked at {loaded / 1e9:.2f} GB.")
    if not tokens:
        return
    prompt = random.Random(0).choices(range(pretrained.config.vocab_size), k=tokens - ANSWER)
    params = SamplingParams(temperature=0, max_tokens=ANSWER, ignore_eos=True)
    llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    stats, itemsize = llm.engine.stats(), llm.engine.runner.backend.kv_dtype.itemsize
    held = stats.peak_used_blocks * stats.bytes_per_block
    needed = needed_bytes(pretrained.shape, tokens, itemsize)
    print(
        f"{tokens:,} tokens held up to {held / 1e6:,.1f} MB, {held / needed:.2f} times what the "
        f"layers need. The process peaked at {peak_memory() / 1e9:.2f} GB."
    )


if __name__ == "__main__":
    typer.run(main)
