"""Putting an engine together: choose a back end, load the model, size the pool."""

import logging
import os
from typing import Any

import torch

from minipaged import checks
from minipaged.config import EngineConfig
from minipaged.engine import Engine
from minipaged.memory.manager import BlockManager
from minipaged.models.base import Model
from minipaged.models.loading import Pretrained
from minipaged.models.rope import context_limit
from minipaged.runner import Runner
from minipaged.sampling.params import SamplingParams
from minipaged.scheduler import Scheduler
from minipaged.sequence import Chunk, Sequence
from minipaged.source import Source
from minipaged.text.tokenizer import Tokenizer, load_tokenizer
from minipaged.validator import Validator
from minipaged_kernels import Backend, Draw
from minipaged_kernels.machine import available_memory
from minipaged_kernels.reference import ReferenceBackend

logger = logging.getLogger("minipaged")

CPU_TOKEN_BUDGET = 512  # more is no faster, and keeps running streams waiting longer


@torch.no_grad()
def build_engine(model_or_name: Any, config: EngineConfig) -> Engine:
    # Whatever can be refused from the description is refused before the weights are fetched.
    pretrained = Pretrained.open(model_or_name, config.revision, config.trust_remote_code)
    max_model_len = choose_max_model_len(config, pretrained)
    backend = choose_backend(config)
    tokenizer = choose_tokenizer(config, pretrained)
    if isinstance(pretrained.origin, Source):
        dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
        pretrained.require_memory("The model", dtype, widens=backend.name != "cpu")
    model = pretrained.load(backend)

    num_blocks = choose_num_blocks(config, model, max_model_len)
    runner = Runner(model, num_blocks, config.block_size)
    warm_up(runner)
    blocks = BlockManager(num_blocks, config.block_size, config.enable_prefix_caching)
    token_budget = config.max_num_batched_tokens or CPU_TOKEN_BUDGET
    validator = Validator(
        tokenizer,
        vocab_size=model.shape.vocab_size,
        max_model_len=max_model_len,
        pool_slots=num_blocks * config.block_size,
        end_token_ids=pretrained.end_token_ids,
        default_params=default_params(pretrained.generation_config),
        seed=config.seed,
    )
    return Engine(validator, Scheduler(blocks, config.max_num_seqs, token_budget), runner)


def choose_max_model_len(config: EngineConfig, pretrained: Pretrained) -> int:
    limit, reason = context_limit(pretrained.config)
    if config.max_model_len and config.max_model_len > limit:
        raise ValueError(f"max_model_len can be at most {limit}: {reason}.")
    return config.max_model_len or limit


def choose_backend(config: EngineConfig) -> Backend:
    checks.one_of("device", config.device, ["auto", "cpu"])
    dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
    if config.attention_backend == "reference":
        return ReferenceBackend(torch.device("cpu"), dtype)
    from minipaged_kernels.cpu import CpuBackend

    return CpuBackend(dtype)


def choose_tokenizer(config: EngineConfig, pretrained: Pretrained) -> Tokenizer | None:
    tokenizer, origin = config.tokenizer, pretrained.origin
    if config.skip_tokenizer_init:
        return None
    if tokenizer is None and isinstance(origin, Source):
        return load_tokenizer(origin)
    if tokenizer is None and not origin.name_or_path:
        raise ValueError("This model has no name: pass tokenizer=... or skip_tokenizer_init=True.")
    if tokenizer is None:
        return load_tokenizer(
            Source(origin.name_or_path, config.revision, config.trust_remote_code)
        )
    if isinstance(tokenizer, str | os.PathLike):
        return load_tokenizer(Source(tokenizer, None, config.trust_remote_code))
    if not hasattr(tokenizer, "apply_chat_template"):
        checks.reject("tokenizer", "a name, a folder or a Transformers tokenizer", tokenizer)
    return tokenizer


def choose_num_blocks(config: EngineConfig, model: Model, max_model_len: int) -> int:
    block_bytes = config.block_size * model.shape.kv_bytes_per_token(model.backend.dtype)
    available = available_memory()
    if config.num_blocks:
        num_blocks = config.num_blocks
    elif config.kv_cache_memory_bytes:
        num_blocks = config.kv_cache_memory_bytes // block_bytes
    else:
        ever_needed = config.max_num_seqs * -(-max_model_len // config.block_size)
        num_blocks = min(available // 4 // block_bytes, ever_needed)

    size, tokens = num_blocks * block_bytes, num_blocks * config.block_size
    if size > available:
        raise ValueError(
            f"A KV pool of {size / 1e9:,.1f} GB does not fit in the {available / 1e9:.1f} GB of "
            "memory available. Lower num_blocks or kv_cache_memory_bytes."
        )
    if tokens < 2:
        raise ValueError(
            f"The KV pool is too small to use: a block takes {block_bytes:,} bytes. "
            "Raise num_blocks or kv_cache_memory_bytes."
        )
    logger.info(f"KV pool: {tokens:,} tokens in {num_blocks:,} blocks, up to {size / 1e9:.2f} GB.")
    if tokens < max_model_len:
        logger.warning(
            f"The KV pool holds {tokens:,} tokens, fewer than max_model_len ({max_model_len:,}). "
            "No sequence can be longer than the pool."
        )
    return num_blocks


def warm_up(runner: Runner) -> None:
    """Run one token, so that kernels compile now rather than during the first request."""
    hidden = runner.run([Chunk(Sequence([0], block_table=[0]), 0, 1)])
    draw = Draw(temperature=1, top_k=1, top_p=1, min_p=0, uniform=0)
    runner.backend.sample(runner.logits(hidden, [0]), [draw])


def default_params(generation_config: Any) -> SamplingParams:
    """For a caller who gives none: what the checkpoint asks for, as Transformers reads it."""
    names = {"repetition_penalty": "repetition_penalty", "max_new_tokens": "max_tokens"}
    settings: dict[str, Any] = {"temperature": 0.0}
    if generation_config.do_sample:
        names |= {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
        settings = {"top_k": 50}
    for theirs, ours in names.items():
        if (value := getattr(generation_config, theirs, None)) is not None:
            settings[ours] = value
    try:
        return SamplingParams(**settings)
    except ValueError as error:
        logger.warning(f"The default is greedy, as the model's generation config is bad: {error}")
        return SamplingParams(temperature=0)
