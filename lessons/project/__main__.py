"""The command line: continue some prompts, serve, or measure."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import NoReturn

import torch

from . import STAND_INS
from .assembly import DEFAULT_MODEL, Options, has

DESCRIPTIONS = {
    "": "Continue some prompts. There are also `my_engine serve` and `my_engine bench`.",
    "serve": "Answer OpenAI's API.",
    "bench": "Measure tokens per second, beside Transformers.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def whole_number(lowest: int, highest: int = 10**9) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"{text!r} is not from {lowest} to {highest:,}")
        return int(text)

    return convert


def make_parser(command: str) -> Parser:
    parser = Parser(f"python -m my_engine {command}".strip(), description=DESCRIPTIONS[command])
    positive, count = whole_number(1), whole_number(0)

    def group(title: str, module: str = "engine", lesson: int = 5) -> Callable:
        note = "" if has(module) else f", after lesson {lesson}"
        return parser.add_argument_group(title + note).add_argument

    add = parser.add_argument
    if command == "serve":
        add = group("the server", "server", 8)
        add("--port", type=whole_number(0, 65535), default=8000, help="at 127.0.0.1 only")
        add("--seats", type=positive, default=32, help="requests that are worked on together")
        add("--queue-length", type=count, default=64, help="requests that may wait for a seat")
    elif command == "bench":
        add("--workload", choices=["mixed", "single"], action="append", help="default: both")
        add("--requests", type=positive, default=16, help="in the mixed workload")
        add("--repeats", type=positive, default=3, help="the median counts")
    else:
        add("prompts", nargs="+")
        add("--max-tokens", type=positive, default=32, help="in each answer")
        add("--json", action="store_true", help="print token ids and counts")
        add = group("choosing tokens", "sampling", 11)
        add("--temperature", type=float, default=0, help="0, the default, is greedy")
        add("--top-k", type=positive, default=50, help="draw from this many tokens; default: 50")
        add("--top-p", type=float, default=1, help="and of those, from this much probability")
        add("--seed", type=int, default=0)
        add("--samples", type=positive, default=1, help="answers that share each prompt's blocks")
        add("--stop", action="append", default=[], help="end an answer before this text")
        add("--template", help="the answer's form: @ stands for a name, and # for a number")

    add = group("the engine")
    add("--model", default=DEFAULT_MODEL, help="a plain Llama")
    add("--num-blocks", type=positive, default=Options.num_blocks, help="in the pool")
    add("--block-size", type=positive, default=Options.block_size, help="in tokens")
    add("--budget", type=positive, default=Options.budget, help="the most tokens in a pass")
    add("--triton", action="store_true", help="attention in Triton; very slow without a GPU")
    add = group("sharing", "sharing", 6)
    add("--prefix-caching", action="store_true", help="share the blocks of prompts' common starts")
    add = group("swapping", "swap", 7)
    add("--swap-blocks", type=count, default=0, help="host blocks, for preempted requests")
    add = group("compiled kernels", "cpu_kernels", 9)
    add("--plain", action="store_true", help="use PyTorch in their place")
    add = group("quantization", "quantization", 10)
    add("--quantize", choices=["int8", "w8a8"], help="w8a8 is very slow")
    add = group("speculation", "speculation", 12)
    add("--speculate", type=count, default=0, help="the longest draft")
    add("--rejection-sampling", action="store_true", help="to verify drafts")
    add = group("a sliding window", "window", 13)
    add("--window", type=count, default=0, help="the tokens that a token sees; it changes answers")
    return parser


def main() -> None:
    words = sys.argv[1:]
    command = words.pop(0) if words[:1] in (["serve"], ["bench"]) else ""
    flags = make_parser(command).parse_intermixed_args(words)
    if not command and flags.prompts in (["serve"], ["bench"]) and "--" not in words:
        raise ValueError(f"`{flags.prompts[0]}` must come before the flags.")
    options = Options(**{field.name: getattr(flags, field.name) for field in fields(Options)})
    if STAND_INS:
        print(f"The reference stands in for: {', '.join(STAND_INS)}.", file=sys.stderr)
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before Transformers imports Triton
    if command == "serve":
        from .serve import run
    elif command == "bench":
        from .bench import run
    else:
        from .generate import run
    run(flags, options)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")  # on one line
    except ModuleNotFoundError as error:
        if str(error.name).startswith(f"{__package__}."):
            sys.exit(f"error: {error}. It is written at the end of its lesson.")
        sys.exit(f"error: {error}.")
