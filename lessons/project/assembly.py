"""Filling the engine's places. Each feature is imported when it is asked for."""

import os
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from .engine import Engine, schedule
from .memory import Memory, PagedCache
from .model import Decoder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Options:
    num_blocks: int = 512
    block_size: int = 16
    budget: int = 256
    triton: bool = False
    prefix_caching: bool = False
    swap_blocks: int = 0
    plain: bool = False
    quantize: str | None = None
    speculate: int = 0
    rejection_sampling: bool = False
    window: int = 0

    def __post_init__(self) -> None:
        if self.rejection_sampling and not self.speculate:
            raise ValueError("--rejection-sampling verifies drafts, so it needs --speculate.")


def has(module: str) -> bool:
    """The package grows by a module with each lesson."""
    return find_spec(f"{__package__}.{module}") is not None


def load(name: str) -> tuple[Any, Any]:
    """Transformers reads the weights, and cuts text into tokens. All the arithmetic is ours."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        hf, report = AutoModelForCausalLM.from_pretrained(
            name, dtype="float32", output_loading_info=True
        )
    except Exception as error:  # each of the libraries that read its files has errors of its own
        raise ValueError(f"Cannot load the model {name!r}: {error}") from error
    if report["missing_keys"]:  # Transformers fills them with random numbers
        raise ValueError(f"The model {name!r} lacks the weight {min(report['missing_keys'])}.")
    return hf, tokenizer


def build_model(hf: Any, options: Options) -> Decoder:
    if options.quantize:
        from .cpu_kernels import FusedDecoder
        from .quantization import int8_linear, integer_linear

        return FusedDecoder(hf, {"int8": int8_linear, "w8a8": integer_linear}[options.quantize])
    if has("cpu_kernels") and not options.plain:
        from .cpu_kernels import FusedDecoder

        return FusedDecoder(hf)
    return Decoder(hf)


def require_room(model: Decoder, options: Options) -> None:
    """The system would kill a process whose pool outgrew the memory, and give no reason."""
    if not hasattr(os, "sysconf"):  # Windows refuses the allocation instead
        return
    slots = (options.num_blocks + options.swap_blocks) * options.block_size
    shape, room = model.shape, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    needed = slots * shape.layers * shape.kv_heads * shape.head_size * 2 * 4  # K and V, in float32
    if needed > room:
        raise ValueError(f"The blocks need {needed / 1e9:,.1f} GB, of {room / 1e9:,.1f} GB in all.")


def build_memory(model: Decoder, cache: PagedCache, options: Options) -> Memory:
    memory = Memory(options.num_blocks, options.block_size)
    if options.prefix_caching or has("sharing"):
        from .sharing import CachingMemory, CopyingMemory

        memory = CachingMemory(cache) if options.prefix_caching else CopyingMemory(cache)
    if options.swap_blocks:
        from .swap import Host, SwappingMemory

        memory = SwappingMemory(memory, cache, Host(model, options.swap_blocks, options.block_size))
    return memory


def build_engine(hf: Any, options: Options) -> Engine:
    model = build_model(hf, options)
    require_room(model, options)
    cache = PagedCache(model, options.num_blocks, options.block_size)
    engine = Engine(model, cache, build_memory(model, cache, options), schedule, options.budget)
    if options.triton:
        from .attention_triton import triton_attention

        if options.block_size.bit_count() > 1 or model.shape.head_size.bit_count() > 1:
            raise ValueError("--triton needs a block size and a head size that are powers of two.")
        engine.kernel = triton_attention
    elif has("cpu_kernels") and not options.plain:
        from .cpu_kernels import compiled_attention

        engine.kernel = compiled_attention
    if options.window:
        from .window import add_window

        add_window(engine, options.window)
    if has("sampling"):
        from .sampling import sample

        engine.sampler = sample
    if options.speculate:
        from .speculation import Speculator, look_up_draft

        guess = partial(look_up_draft, longest=3, count=options.speculate)
        speculator = Speculator(engine, guess, options.rejection_sampling)
        engine.proposer, engine.sampler = speculator.add_drafts, speculator.sample
    return engine
