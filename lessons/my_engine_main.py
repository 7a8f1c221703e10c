"""python -m my_engine "a prompt" "another prompt" """

import argparse
import json
import os
import sys
from functools import partial

import torch

from . import STAND_INS
from .block_tables import Memory, PagedCache
from .continuous_batching import Engine, schedule
from .model import Decoder
from .paged_kernel import paged_attention


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m my_engine", description="Continue some prompts.")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--max-tokens", type=positive, default=32, help="in each answer")
    parser.add_argument("--num-blocks", type=positive, default=256)
    parser.add_argument("--block-size", type=positive, default=16)
    parser.add_argument("--budget", type=positive, default=256, help="the most tokens in a pass")
    parser.add_argument("--triton", action="store_true", help="very slow without a GPU")
    parser.add_argument("--json", action="store_true", help="print token ids and counts")
    parser.add_argument("--temperature", type=float, default=0, help="0 is greedy; after lesson 11")
    parser.add_argument("--top-k", type=positive, default=50, help="with a temperature")
    parser.add_argument("--top-p", type=float, default=1, help="with a temperature")
    parser.add_argument("--seed", type=int, default=0, help="with a temperature")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--prefix-caching", action="store_true", help="after lesson 6")
    either.add_argument("--swap-blocks", type=positive, help="host blocks; after lesson 7")
    either.add_argument("--speculate", type=positive, help="the longest draft; after lesson 12")
    options = parser.parse_args()
    if not (options.temperature == 0 or options.temperature >= 1e-5) or not 0 < options.top_p <= 1:
        parser.error("--temperature must be 0 or at least 1e-5, and --top-p above 0 and at most 1")
    return options


def build_engine(model: Decoder, options: argparse.Namespace) -> Engine:
    cache = PagedCache(model, options.num_blocks, options.block_size)
    memory, policy = Memory(options.num_blocks, options.block_size), schedule
    kernel = paged_attention
    if options.triton:
        from .paged_kernel_triton import triton_attention

        if options.block_size.bit_count() > 1 or model.shape.head_size.bit_count() > 1:
            raise ValueError("--triton needs a block size and a head size that are powers of two.")
        kernel = triton_attention
    if options.prefix_caching:
        from .sharing import CachingMemory

        memory = CachingMemory(cache)
    if options.swap_blocks:
        from .memory_pressure import Host, SwappingPolicy

        policy = SwappingPolicy(memory, cache, Host(model, options.swap_blocks, options.block_size))
    if options.speculate:
        from .speculation import SpeculatingEngine, look_up_draft

        propose = partial(look_up_draft, longest=3, count=options.speculate)
        return SpeculatingEngine(propose, model, cache, memory, policy, options.budget, kernel)
    if options.temperature:
        from .choosing_tokens import SamplingEngine

        return SamplingEngine(model, cache, memory, policy, options.budget, kernel)
    return Engine(model, cache, memory, policy, options.budget, kernel)


def main() -> None:
    options = read_options()
    if STAND_INS:
        print(f"The reference stands in for: {', '.join(STAND_INS)}.", file=sys.stderr)
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before Transformers imports Triton
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Transformers reads the files and cuts text into tokens. All the arithmetic is ours.
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = Decoder(AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"))
    engine = build_engine(model, options)
    prompts = [tokenizer.encode(text) for text in options.prompts]
    add = engine.add
    if options.temperature:
        from .choosing_tokens import sampler

        choose = sampler(options.seed, options.temperature, options.top_k, options.top_p)
        add = partial(engine.add, choose=choose)
    sequences = [add(prompt, options.max_tokens) for prompt in prompts]

    counts = {"passes": 0, "tokens_computed": 0, "preemptions": 0}
    while engine.running or engine.waiting:
        plan = engine.step()
        counts["passes"] += 1
        counts["tokens_computed"] += sum(count for _, count in plan)
        counts["preemptions"] += len(engine.preempted)

    answers = [s.token_ids[len(prompt) :] for s, prompt in zip(sequences, prompts, strict=True)]
    if options.json:
        print(json.dumps({"token_ids": answers, **counts}))
        return
    sys.stdout.reconfigure(errors="backslashreplace")  # for consoles that lack some characters
    for sequence in sequences:
        print(tokenizer.decode(sequence.token_ids, skip_special_tokens=True), end="\n\n")
    print(", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in counts.items()))


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name.startswith(f"{__package__}."):
            sys.exit(f"error: {error}. It is written at the end of its lesson.")
        sys.exit(f"error: {error}.")
