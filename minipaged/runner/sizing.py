"""How many blocks the KV pool gets."""

import logging
import math
from typing import NamedTuple

import torch

from minipaged.config import EngineConfig
from minipaged.models.base import Model
from minipaged.runner.hybrid import make_runner
from minipaged.runner.placement import Placement
from minipaged.runner.runner import Runner
from minipaged.sequence import blocks_for
from minipaged_kernels import Draw
from minipaged_kernels.machine import available_memory
from minipaged_kernels.reference import QUERIES_AT_ONCE

logger = logging.getLogger("minipaged")

GPU_MARGIN = 512 * 2**20  # for CUDA graphs, and for gaps between allocations
DEFAULT_SWAP_BYTES = 4 * 2**30
STATES_EACH = 20  # that a sequence could use at once: its own two, snapshots, and a draft's


class DraftBytes(NamedTuple):
    """What a draft model will take. Its pool gets as many blocks as the model's."""

    weights: int = 0
    per_token: int = 0


NO_DRAFT = DraftBytes()


class PoolBudget(NamedTuple):
    default: int  # the bytes that the pool gets unless it is given a size
    most: int  # that it may be given


def cpu_budget(local_ranks: int, draft_weight_bytes: int) -> PoolBudget:
    available = max(0, available_memory() - draft_weight_bytes) // local_ranks
    return PoolBudget(available // 4, available)


def gpu_budget(
    config: EngineConfig,
    model: Model,
    placement: Placement,
    weight_bytes: int,
    token_budget: int,
    max_model_len: int,
    draft_weight_bytes: int = 0,
) -> PoolBudget:
    """What the largest step needs is measured, by running one."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_largest_step(model, placement, config, token_budget, max_model_len)
    reserve = torch.cuda.max_memory_allocated() - before + GPU_MARGIN + draft_weight_bytes
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    our_share = int(total * config.gpu_memory_utilization) - weight_bytes
    return PoolBudget(max(0, min(our_share, free) - reserve), max(0, free - reserve))


def run_largest_step(
    model: Model, placement: Placement, config: EngineConfig, token_budget: int, max_model_len: int
) -> None:
    """Only its memory matters, so every table points at the one block there is."""
    count = min(config.max_num_seqs, token_budget)
    length = min(math.ceil(token_budget / count), max_model_len)
    # The reference's attention needs most memory for a whole slice of queries at full context.
    late = max(length, min(QUERIES_AT_ONCE, token_budget, max_model_len))
    chunks = [placement.layout.placeholder(max_model_len - late, max_model_len)]
    runner = make_runner(model, 1, placement)
    hidden = runner.run(chunks + [placement.layout.placeholder(0, length)] * (count - 1))
    logits = runner.logits(hidden, list(range(count)))
    logprobs = logits.log_softmax(-1)  # as if every request wanted them, and top-p too
    draw = Draw(temperature=1, top_k=logits.shape[1], top_p=0.5, min_p=0, uniform=0)
    model.backend.sample(logprobs, [draw] * count)


def choose_num_blocks(
    config: EngineConfig,
    placement: Placement,
    max_model_len: int,
    budget: PoolBudget,
    draft_bytes_per_token: int,
) -> int:
    """The option `num_blocks` counts blocks for all layers, so each group gets so many."""
    layout, groups = placement.layout, len(placement.layout.windows)
    block_bytes = config.block_size * (placement.bytes_per_token + draft_bytes_per_token)
    if config.num_blocks:
        num_blocks = config.num_blocks
    elif config.kv_cache_memory_bytes:
        num_blocks = config.kv_cache_memory_bytes // block_bytes
    else:
        states = math.ceil(STATES_EACH * layout.state_blocks / groups)
        ever_needed = config.max_num_seqs * (blocks_for(max_model_len, config.block_size) + states)
        num_blocks = min(budget.default // block_bytes, ever_needed)

    size, tokens = num_blocks * block_bytes, num_blocks * config.block_size
    if size > budget.most:
        raise ValueError(
            f"A KV pool of {size / 1e9:,.1f} GB does not fit in the {budget.most / 1e9:.1f} GB of "
            "memory available. Lower num_blocks or kv_cache_memory_bytes."
        )
    longest = layout.longest_sequence(num_blocks * groups, max_model_len)
    if longest < 2:
        least = math.ceil(layout.blocks_needed(2) / groups)
        raise ValueError(
            f"The KV pool is too small to use: a block takes {block_bytes:,} bytes, and the "
            f"shortest request needs {least}. Raise num_blocks, kv_cache_memory_bytes or "
            "gpu_memory_utilization, or free some memory."
        )
    logger.info(f"KV pool: {tokens:,} tokens in {num_blocks:,} blocks, up to {size / 1e6:,.0f} MB.")
    if layout.state_blocks:
        states = 2 * layout.state_blocks * placement.block_bytes
        logger.info(f"Of that, each running sequence takes {states / 1e6:,.1f} MB for its states.")
    if longest < max_model_len:
        logger.warning(
            f"The KV pool holds {longest:,} tokens, fewer than max_model_len ({max_model_len:,}). "
            "No sequence can be longer than the pool."
        )
    return num_blocks * groups


def pool_option(config: EngineConfig, device: torch.device) -> str:
    """The option to raise for a larger pool."""
    if config.num_blocks:
        return "num_blocks"
    is_by_share = device.type == "cuda" and not config.kv_cache_memory_bytes
    return "gpu_memory_utilization" if is_by_share else "kv_cache_memory_bytes"


def choose_num_host_blocks(config: EngineConfig, runner: Runner) -> int:
    """For swapping. The default is 4 GiB, or a quarter of the memory left if that is less."""
    left = available_memory()
    if runner.backend.device.type == "cpu":  # the pool takes its memory only as it is used
        left = max(0, left - runner.num_blocks * runner.bytes_per_block)
    size = min(DEFAULT_SWAP_BYTES, left // 4)
    if config.swap_space is not None:
        size = int(config.swap_space * 2**30)
    if size > left:
        raise ValueError(
            f"A swap_space of {config.swap_space:g} GiB does not fit in the {left / 2**30:.1f} GiB "
            "of memory that is left."
        )
    return size // runner.bytes_per_block
