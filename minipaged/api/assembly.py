"""Putting an engine together: a validator, a scheduler with its blocks, and a runner."""

import logging
import os
from typing import Any

import torch

from minipaged import checks
from minipaged.api.defaults import default_params
from minipaged.config import EngineConfig
from minipaged.engine.engine import Engine
from minipaged.engine.fork_guard import note_model_load
from minipaged.engine.scheduler import Scheduler
from minipaged.engine.validator import Validator
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.startup_log import log_what_runs
from minipaged.memory.hybrid import make_block_manager
from minipaged.memory.manager import BlockManager
from minipaged.memory.swap import with_swap
from minipaged.models.rope import context_limit
from minipaged.parallel.ranks import start_ranks
from minipaged.runner import Runner
from minipaged.runner.devices import choose_device
from minipaged.runner.sizing import NO_DRAFT, choose_num_host_blocks, pool_option
from minipaged.runner.startup import start_runner
from minipaged.speculation.engine import SpeculatingEngine
from minipaged.speculation.startup import open_draft_model, start_speculator
from minipaged.text.tokenizer import Tokenizer
from minipaged.text.tokenizer_files import find_tokenizer, load_tokenizer, own_tokenizer
from minipaged.text.tool_formats import Parsers

logger = logging.getLogger("minipaged")

# Tokens in a step. More is no faster, and keeps running streams waiting longer.
TOKEN_BUDGET = {"cpu": 512, "cuda": 8192}


@torch.no_grad()
def build_engine(model_or_name: Any, config: EngineConfig) -> Engine:
    note_model_load()
    device = choose_device(config)
    # Whatever can be refused from the description is refused before the weights are fetched.
    pretrained = Pretrained.open(
        model_or_name, config.revision, config.trust_remote_code, config.model_impl
    ).with_generation_settings(config.override_generation_config)
    defaults = default_params(pretrained, device)
    max_model_len = choose_max_model_len(config, pretrained)
    token_budget = config.max_num_batched_tokens or TOKEN_BUDGET[device.type]
    tokenizer = choose_tokenizer(config, pretrained)
    speculation, draft = config.speculation, None
    if speculation and speculation.model is not None:
        draft = open_draft_model(speculation.model, config, pretrained, tokenizer, device)

    log_what_runs(pretrained)
    start = start_ranks if config.tensor_parallel_size > 1 else start_runner
    draft_bytes = draft.memory_needed(max_model_len, token_budget) if draft else NO_DRAFT
    runner = start(config, pretrained, device, token_budget, max_model_len, draft_bytes)

    blocks = start_block_manager(config, runner)
    validator = Validator(
        tokenizer,
        vocab_size=pretrained.config.vocab_size,
        max_model_len=max_model_len,
        pool_slots=runner.layout.longest_sequence(runner.num_blocks, max_model_len),
        end_token_ids=pretrained.end_token_ids,
        default_params=defaults,
        seed=config.seed,
        parsers=Parsers(config.tool_call_parser, config.reasoning_parser),
        pool_option=pool_option(config, device),
        has_default_length=pretrained.generation_config.max_new_tokens is not None,
    )
    scheduler = Scheduler(blocks, config.max_num_seqs, token_budget)
    if speculation is None:
        return Engine(validator, scheduler, runner)
    speculator = start_speculator(
        speculation, pretrained, draft, runner, blocks, token_budget, max_model_len
    )
    return SpeculatingEngine(validator, scheduler, runner, speculator)


def start_block_manager(config: EngineConfig, runner: Runner) -> BlockManager:
    blocks = make_block_manager(runner.num_blocks, runner.layout, config.enable_prefix_caching)
    if config.preemption_mode == "recompute":
        return blocks
    num_host_blocks = choose_num_host_blocks(config, runner)
    runner.mover.reserve_host_blocks(num_host_blocks)
    return with_swap(blocks, num_host_blocks)


def choose_max_model_len(config: EngineConfig, pretrained: Pretrained) -> int:
    limit, reason = context_limit(pretrained.config)
    if config.max_model_len and config.max_model_len > limit:
        raise ValueError(f"max_model_len can be at most {limit}: {reason}.")
    if not config.max_model_len and limit < (stated := pretrained.config.max_position_embeddings):
        logger.warning(f"The context is {limit:,} tokens, not the config's {stated:,}: {reason}.")
    return config.max_model_len or limit


def choose_tokenizer(config: EngineConfig, pretrained: Pretrained) -> Tokenizer | None:
    tokenizer = config.tokenizer
    if config.skip_tokenizer_init:
        return None
    if tokenizer is None:
        return own_tokenizer(pretrained, config.revision, config.trust_remote_code)
    if isinstance(tokenizer, str | os.PathLike):
        return load_tokenizer(find_tokenizer(tokenizer, config.trust_remote_code))
    if not hasattr(tokenizer, "apply_chat_template"):
        checks.reject("tokenizer", "a name, a folder or a Transformers tokenizer", tokenizer)
    return tokenizer
