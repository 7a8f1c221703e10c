"""From a model's description to a runner: choose a back end, load, size the pool, warm up."""

from collections.abc import Callable

import numpy as np
import torch

from minipaged.checks import summarise
from minipaged.config import EngineConfig
from minipaged.loading.footprint import require_memory
from minipaged.loading.loader import load_model
from minipaged.loading.pretrained import Pretrained
from minipaged.models.base import Model, experts_per_token
from minipaged.runner.devices import choose_backend, choose_dtype, fall_back, keeps_quantized
from minipaged.runner.graphs import GraphRunner, on_device
from minipaged.runner.hybrid import make_runner
from minipaged.runner.placement import place_layers
from minipaged.runner.runner import Runner
from minipaged.runner.sizing import NO_DRAFT, DraftBytes, choose_num_blocks, cpu_budget, gpu_budget
from minipaged_kernels import Backend, Draw


def start_runner(
    config: EngineConfig,
    pretrained: Pretrained,
    device: torch.device,
    token_budget: int,
    max_model_len: int,
    draft: DraftBytes = NO_DRAFT,
    *,
    is_draft: bool = False,
    load: Callable[[Pretrained, Backend], Model] = load_model,
    local_ranks: int = 1,
    agree: Callable[[int], int] = lambda num_blocks: num_blocks,
) -> Runner:
    """Memory is left for a `draft` model, which is started afterwards with `is_draft`.

    The last three are for a split model: each rank has its own `load`, `local_ranks` share this
    machine, and all `agree` on a pool size.
    """
    dtype = choose_dtype(config, device, pretrained.config)
    with on_device(device):
        as_stored = keeps_quantized(config, device, pretrained)
        backend = choose_backend(config, device, dtype, pretrained.shape, as_stored)
        try:
            if device.type == "cpu":
                if pretrained.files:
                    formats = dtype, backend.widens_weights, backend.quantized
                    ranks, keeps = config.tensor_parallel_size, backend.keeps_quantized
                    require_memory("The model", pretrained, *formats, ranks, keeps)
                model, weight_bytes = load(pretrained, backend), 0
            else:
                before = torch.cuda.memory_allocated()
                model = load(pretrained, backend)
                agree(0)  # a rank that failed to load is noticed here, and not by NCCL
                weight_bytes = torch.cuda.memory_allocated() - before
            placement = place_layers(
                model.shape, backend.kv_dtype, config.block_size, max_model_len, token_budget
            )
            if device.type == "cpu":
                budget = cpu_budget(local_ranks, draft.weights)
            else:
                sizes = weight_bytes, token_budget, max_model_len, draft.weights
                budget = gpu_budget(config, model, placement, *sizes)
            if is_draft and config.num_blocks:  # both pools were sized with the model's
                num_blocks = config.num_blocks * len(placement.layout.windows)
            else:
                mine = choose_num_blocks(config, placement, max_model_len, budget, draft.per_token)
                num_blocks = agree(mine)
            runner = make_runner(model, num_blocks, placement)
        except torch.OutOfMemoryError as error:
            raise ValueError(
                "The GPU has too little memory for this model and its largest step. Choose a "
                "smaller model or a 16-bit dtype, or lower max_num_batched_tokens and max_num_seqs."
            ) from error
        if backend.needs_warm_up:
            warm_up(runner)
        # A graph repeats only our kernels: not Transformers' Python, nor an all-reduce.
        is_ours = pretrained.definition and config.tensor_parallel_size == 1
        is_plain = not (placement.layout.state_blocks or experts_per_token(pretrained.config))
        if is_ours and not config.enforce_eager and (is_plain or backend.replays_everything):
            longest = longest_replayed_chunk(config, is_draft)
            most_rows = min(config.max_num_seqs * longest, token_budget)
            record_graphs(runner, most_rows, max_model_len, longest)
    return runner


def longest_replayed_chunk(config: EngineConfig, is_draft: bool) -> int:
    if is_draft:  # it often has two new tokens: its own last guess, and the target's token
        return 2
    return 1 + config.speculation.num_speculative_tokens if config.speculation else 1


def warm_up(runner: Runner) -> None:
    """Call every kernel, on one token and on two, so that none is compiled during a request."""
    draw = Draw(temperature=1, top_k=1, top_p=1, min_p=0, uniform=0)
    for count in (1, 2):
        hidden = runner.run([runner.layout.placeholder(0, 1)] * count)
        logits = runner.logits(hidden, [0] * count)
        runner.backend.sample(logits, [draw] * count)
    token_ids, counts = np.zeros(0, np.int32), np.zeros(count, np.int32)
    runner.backend.apply_repetition_penalty(logits, token_ids, counts, np.ones(count, np.float32))
    runner.backend.apply_token_bitmasks(logits, np.zeros(0, np.int64), np.zeros((0, 1), np.uint8))


def record_graphs(
    runner: GraphRunner, most_rows: int, max_model_len: int, longest_chunk: int
) -> None:
    try:
        if graphs := runner.backend.graphs(longest_chunk):
            runner.record_graphs(graphs, most_rows, max_model_len, longest_chunk)
    except Exception as error:
        fall_back(f"Graphs cannot be used ({summarise(error)})", "Running without them")
