"""Putting an engine together: choose a back end, load the model, size the pool."""

import logging
import os
from typing import Any

import torch

from minipaged import checks
from minipaged.config import EngineConfig
from minipaged.devices import choose_backend, choose_device, choose_dtype, fall_back
from minipaged.engine import Engine
from minipaged.graphs import CPU_SIZES, GPU_SIZES, GraphRunner, cuda_graph_recorder, on_device
from minipaged.memory.manager import BlockManager
from minipaged.memory.swap import SwappingBlockManager
from minipaged.models.base import ModelShape
from minipaged.models.loading import Pretrained
from minipaged.models.rope import context_limit
from minipaged.runner import Runner
from minipaged.sampling.params import SamplingParams
from minipaged.scheduler import Scheduler
from minipaged.sequence import Chunk, Sequence
from minipaged.sizing import choose_num_blocks, choose_num_host_blocks, cpu_budget, gpu_budget
from minipaged.source import Source, summarise
from minipaged.text.tokenizer import Tokenizer, load_tokenizer
from minipaged.validator import Validator
from minipaged_kernels import Backend, Draw

logger = logging.getLogger("minipaged")

# Tokens in a step. More is no faster, and keeps running streams waiting longer.
TOKEN_BUDGET = {"cpu": 512, "cuda": 8192}


@torch.no_grad()
def build_engine(model_or_name: Any, config: EngineConfig) -> Engine:
    device = choose_device(config)
    # Whatever can be refused from the description is refused before the weights are fetched.
    pretrained = Pretrained.open(model_or_name, config.revision, config.trust_remote_code)
    max_model_len = choose_max_model_len(config, pretrained)
    token_budget = config.max_num_batched_tokens or TOKEN_BUDGET[device.type]
    tokenizer = choose_tokenizer(config, pretrained)

    dtype = choose_dtype(config, device, pretrained.config)
    with on_device(device):
        backend = choose_backend(config, device, dtype, ModelShape.from_config(pretrained.config))
        if device.type == "cpu":
            runner = start_on_cpu(config, pretrained, backend, dtype, max_model_len)
        else:
            runner = start_on_gpu(config, pretrained, backend, token_budget, max_model_len)
        if not config.enforce_eager:
            record_graphs(runner, min(config.max_num_seqs, token_budget), max_model_len)

    blocks = make_block_manager(config, runner)
    validator = Validator(
        tokenizer,
        vocab_size=pretrained.config.vocab_size,
        max_model_len=max_model_len,
        pool_slots=runner.num_blocks * config.block_size,
        end_token_ids=pretrained.end_token_ids,
        default_params=default_params(pretrained.generation_config),
        seed=config.seed,
    )
    return Engine(validator, Scheduler(blocks, config.max_num_seqs, token_budget), runner)


def make_block_manager(config: EngineConfig, runner: Runner) -> BlockManager:
    pool = runner.num_blocks, config.block_size, config.enable_prefix_caching
    if config.preemption_mode == "recompute":
        return BlockManager(*pool)
    num_host_blocks = choose_num_host_blocks(config, runner)
    runner.mover.reserve_host_blocks(num_host_blocks)
    return SwappingBlockManager(*pool, num_host_blocks)


def start_on_cpu(
    config: EngineConfig,
    pretrained: Pretrained,
    backend: Backend,
    dtype: torch.dtype,
    max_model_len: int,
) -> GraphRunner:
    if isinstance(pretrained.origin, Source):
        pretrained.require_memory("The model", dtype, widens=backend.name != "cpu")
    model = pretrained.load(backend)
    num_blocks = choose_num_blocks(config, model, max_model_len, *cpu_budget())
    runner = GraphRunner(model, num_blocks, config.block_size)
    if backend.name == "cpu":  # one token, so that kernels compile now and not during a request
        hidden = runner.run([Chunk(Sequence([0], block_table=[0]), 0, 1)])
        draw = Draw(temperature=1, top_k=1, top_p=1, min_p=0, uniform=0)
        backend.sample(runner.logits(hidden, [0]), [draw])
    return runner


def start_on_gpu(
    config: EngineConfig,
    pretrained: Pretrained,
    backend: Backend,
    token_budget: int,
    max_model_len: int,
) -> GraphRunner:
    try:
        before = torch.cuda.memory_allocated()
        model = pretrained.load(backend)
        weight_bytes = torch.cuda.memory_allocated() - before
        budget = gpu_budget(config, model, weight_bytes, token_budget, max_model_len)
        num_blocks = choose_num_blocks(config, model, max_model_len, *budget)
        runner = GraphRunner(model, num_blocks, config.block_size)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "The GPU has too little memory for this model and its largest step. Choose a smaller "
            "model or a 16-bit dtype, or lower max_num_batched_tokens and max_num_seqs."
        ) from error
    return runner


def record_graphs(runner: GraphRunner, most_sequences: int, max_model_len: int) -> None:
    backend = runner.backend
    try:
        if backend.name == "cpu":
            from minipaged_kernels.cpu import record

            runner.record_graphs(record, CPU_SIZES, most_sequences, max_model_len)
        elif backend.name == "triton" and backend.device.type == "cuda":
            runner.record_graphs(cuda_graph_recorder(), GPU_SIZES, most_sequences, max_model_len)
    except Exception as error:
        fall_back(f"Graphs cannot be used ({summarise(error)})", "Running without them")


def choose_max_model_len(config: EngineConfig, pretrained: Pretrained) -> int:
    limit, reason = context_limit(pretrained.config)
    if config.max_model_len and config.max_model_len > limit:
        raise ValueError(f"max_model_len can be at most {limit}: {reason}.")
    return config.max_model_len or limit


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
