"""From a `speculative_config` to a speculator: check the draft model, load it, and time both."""

import dataclasses
import logging
import os
from dataclasses import dataclass
from typing import Any

import torch

from minipaged.checks import explain_failure
from minipaged.config import EngineConfig, SpeculativeConfig
from minipaged.loading.footprint import loaded_bytes
from minipaged.loading.pretrained import Pretrained
from minipaged.memory.manager import BlockManager
from minipaged.models.bridge.support import count_parameters
from minipaged.models.rope import context_limit
from minipaged.runner import Runner
from minipaged.runner.devices import (
    choose_dtype,
    choose_kv_dtype,
    keeps_quantized,
    uses_cpu_kernels,
)
from minipaged.runner.placement import place_layers
from minipaged.runner.sizing import DraftBytes
from minipaged.runner.startup import start_runner
from minipaged.speculation.costs import measure_pass_time
from minipaged.speculation.draft import Proposer
from minipaged.speculation.draft_model import DraftModelProposer
from minipaged.speculation.experts import expert_share
from minipaged.speculation.ngram import NgramProposer
from minipaged.speculation.speculator import Speculator
from minipaged.text.tokenizer import Tokenizer
from minipaged.text.tokenizer_files import own_tokenizer

logger = logging.getLogger("minipaged")

REFUSAL = "Cannot use the draft model"


@dataclass(frozen=True)
class DraftModel:
    """A draft model's description, checked. The target's pool is sized before this is loaded."""

    pretrained: Pretrained
    config: EngineConfig
    device: torch.device

    def memory_needed(self, max_model_len: int, token_budget: int) -> DraftBytes:
        config, description = self.config, self.pretrained.config
        dtype = choose_dtype(config, self.device, description)
        keeps = keeps_quantized(config, self.device, self.pretrained)
        kv_dtype = choose_kv_dtype(config, self.device, dtype, keeps)
        parameters, quantized = count_parameters(description), bool(config.quantization)
        widens = not uses_cpu_kernels(config, self.device)
        weights = loaded_bytes(self.pretrained, parameters, dtype, widens, quantized, keeps)
        sizes = config.block_size, self.max_length(max_model_len), token_budget
        placement = place_layers(self.pretrained.shape, kv_dtype, *sizes)
        return DraftBytes(int(weights), placement.bytes_per_token)

    def max_length(self, max_model_len: int) -> int:
        return min(max_model_len, context_limit(self.pretrained.config)[0])


def open_draft_model(
    model: Any,
    config: EngineConfig,
    target: Pretrained,
    tokenizer: Tokenizer | None,
    device: torch.device,
) -> DraftModel:
    with explain_failure(REFUSAL):
        pretrained = Pretrained.open(model, None, config.trust_remote_code)
    if difference := vocabulary_difference(pretrained, target, tokenizer):
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else model.name_or_path
        raise ValueError(
            f"The draft model {name or type(model).__name__!r} has another vocabulary: "
            f"{difference}. Choose a small model of the same family."
        )
    if pretrained.files:
        with explain_failure(REFUSAL):  # now, and not after the target has been loaded
            pretrained.files.paths()
    # Its errors cannot change a token, so where our int8 kernels run, it uses those.
    own_config = dataclasses.replace(
        config,
        speculative_config=None,
        quantization="int8" if uses_cpu_kernels(config, device) else config.quantization,
        kv_cache_memory_bytes=None,
        tensor_parallel_size=1,
    )
    return DraftModel(pretrained, own_config, device)


def vocabulary_difference(
    draft: Pretrained, target: Pretrained, tokenizer: Tokenizer | None
) -> str | None:
    """With both tokenizers, the models may differ in added tokens and in padding, as Qwen's do."""
    if tokenizer is not None and (own := _find_tokenizer(draft)) is not None:
        added = {*own.get_added_vocab().values(), *tokenizer.get_added_vocab().values()}
        ours, theirs = (
            {i: text for text, i in each.get_vocab().items() if i not in added}
            for each in (own, tokenizer)
        )
        for i in sorted({i for i, _ in ours.items() ^ theirs.items()}):
            return f"its token {i} is {ours.get(i)!r}, and the model's is {theirs.get(i)!r}"
    elif (size := draft.config.vocab_size) != target.config.vocab_size:
        return f"it has {size:,} tokens, and the model has {target.config.vocab_size:,}"
    return None


def _find_tokenizer(pretrained: Pretrained) -> Any:
    if not pretrained.named_source and not pretrained.origin.name_or_path:
        return None
    try:
        return own_tokenizer(pretrained, None, False)
    except ValueError:
        logger.warning("The draft model has no usable tokenizer: only vocab_size is compared.")
        return None


def start_speculator(
    speculation: SpeculativeConfig,
    target: Pretrained,
    draft: DraftModel | None,
    runner: Runner,
    blocks: BlockManager,
    token_budget: int,
    max_model_len: int,
) -> Speculator:
    shortest, longest = speculation.lookup_sizes
    proposers: list[Proposer] = [NgramProposer(shortest, longest)]
    pass_time = measure_pass_time(runner, token_budget, expert_share(target.config))
    if draft:
        max_length = draft.max_length(max_model_len)
        num_blocks = runner.num_blocks // len(runner.layout.windows)  # as the option counts them
        config = dataclasses.replace(draft.config, num_blocks=num_blocks)
        with explain_failure(REFUSAL):
            own = start_runner(
                config, draft.pretrained, draft.device, token_budget, max_length, is_draft=True
            )
        if (least := own.layout.blocks_needed(2)) > own.num_blocks:
            raise ValueError(
                f"{REFUSAL}: its states need {least} blocks, and its pool has {own.num_blocks}, "
                "as the model's does. Raise num_blocks or kv_cache_memory_bytes."
            )
        own_time = measure_pass_time(own, token_budget, expert_share(draft.pretrained.config))
        caching, vocab_size = blocks.enable_prefix_caching, runner.model.shape.vocab_size
        proposers.append(
            DraftModelProposer(
                own, own_time, pass_time(1), caching, vocab_size, max_length, token_budget
            )
        )
        share = own_time(1) / pass_time(1)
        logger.info(f"A pass of the draft model takes {share:.0%} of the time of the model's.")
    return Speculator(
        blocks, token_budget, proposers, speculation.num_speculative_tokens, pass_time
    )
