"""On the CPU path a request's logits do not depend, by one bit, on how it was scheduled."""

from functools import partial

import pytest
import torch

from minipaged.config import DEFAULT_MODEL
from support.gguf_files import blocky_model, from_model
from support.harness import CHEAPER_FORMATS, greedy_with_logits, harsh_llm
from support.tiny import FAMILIES, HYBRIDS, random_ids, tiny_model

CASES = [
    *((family, {}) for family in FAMILIES | HYBRIDS),
    *((family, formats) for family in ("gpt2", "qwen3_5_moe_text") for formats in CHEAPER_FORMATS),
    pytest.param("real", {}, marks=pytest.mark.hub),
    pytest.param("real", {"quantization": "int8"}, marks=pytest.mark.hub),
]


@pytest.mark.parametrize(("family", "formats"), CASES, ids=str)
def test_logits_are_bit_identical(family, formats):
    model = DEFAULT_MODEL if family == "real" else tiny_model(family)
    check_bits(partial(harsh_llm, model, **formats))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma4_text", "qwen3_5_moe_text"])
def test_a_gguf_files_logits_are_bit_identical(family, tmp_path):
    file = from_model(blocky_model(family, width=256)).quantize("Q4_0", "Q8_0", "Q5_1", "IQ4_NL")
    path = file.write(tmp_path / "model.gguf")
    assert harsh_llm(path, skip_tokenizer_init=True).engine.runner.backend.keeps_quantized
    check_bits(partial(harsh_llm, path, skip_tokenizer_init=True))


def check_bits(start):
    prompt = random_ids(45)
    others = [random_ids(length, seed=length) for length in (1, 30, 7, 70, 2, 19, 4, 11)]

    def run(llm, before=()):
        return greedy_with_logits(llm, [*before, prompt], 24, ignore_eos=True)[-1]

    llm = start(num_blocks=200)
    _, alone = run(llm)

    result, after_a_hit = run(llm)
    assert result.num_cached_tokens == 32
    assert torch.equal(after_a_hit, alone)

    llm.reset_prefix_cache()
    _, in_a_batch = run(llm, others)
    assert max(map(len, llm.steps)) == 9
    assert torch.equal(in_a_batch, alone)

    assert llm.engine.runner.replays  # the runs above were partly replays; the next is not
    llm = start(max_num_batched_tokens=7, block_size=3, num_blocks=200, enforce_eager=True)
    assert not llm.engine.runner.replays
    _, chunked = run(llm)
    assert llm.steps[:2] == [[(0, 7)], [(7, 14)]]
    assert torch.equal(chunked, alone)

    def preempt(llm):
        """In the middle of its answer, as the pool would for an older request."""
        engine = llm.engine

        def after_a_step(event):
            if len(llm.steps) == 10:
                engine.scheduler.preempt(next(reversed(engine.scheduler.running)), needed_by=None)

        engine.listeners.append(after_a_step)
        return run(llm, [others[1]])[1]

    llm = start(enable_prefix_caching=False)
    assert torch.equal(preempt(llm), alone) and (0, 55) in llm.steps[10]

    llm = start(enable_prefix_caching=False, preemption_mode="swap")
    swapped = preempt(llm)
    assert llm.engine.stats().swaps == 1
    assert torch.equal(swapped, alone)
