"""Three parts of the real engine that a learner can replace with their own."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from minipaged.api.llm import LLM
from minipaged.engine.scheduler import Scheduler
from minipaged.learn.decoder import Decoder
from minipaged.memory.pool import BlockPool
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels import Batch, KVCache


class BlockAllocator(Protocol):
    """Made by calling its class with the number of blocks.

    If it also has `share(block)`, it counts holders itself, and gets a `free` from each of them.
    """

    @property
    def num_free(self) -> int: ...
    def allocate(self) -> int: ...
    def free(self, block: int) -> None: ...


class Attention(Protocol):
    def __call__(
        self,
        q: Tensor,  # [tokens, heads, head_size]
        keys: Tensor,  # [blocks, block_size, kv_heads, head_size], with the new tokens stored
        values: Tensor,
        tables: Tensor,  # [tokens, most blocks] the block table of each token's sequence
        positions: Tensor,  # [tokens]
        scale: float,
        window: int,
        /,
    ) -> Tensor:
        """Shaped like `q`."""


class Memory(Protocol):
    def grow(self, sequence: Sequence) -> bool:
        """Get blocks for all its known tokens, or return False and change nothing."""

    def free(self, sequence: Sequence) -> None:
        """Take all its blocks back, and set `num_computed` to 0."""


class Policy(Protocol):
    def __call__(
        self, running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int, /
    ) -> list[tuple[Sequence, int]]:
        """Move sequences between the two queues. Return who computes how many tokens."""


class PluggedLLM(LLM):
    calls: Counter[str]  # how often the engine has called each of the learner's parts


def engine_with(
    model: Decoder,
    *,
    allocator: Callable[[int], BlockAllocator] | None = None,
    attention: Attention | None = None,
    policy: Policy | None = None,
    **options: Any,
) -> PluggedLLM:
    """The real engine on the reference back end, with these parts in place of its own."""
    if allocator or policy:  # neither knows about idle blocks
        options["enable_prefix_caching"] = False
    text = {"tokenizer": model.tokenizer} if model.tokenizer else {"skip_tokenizer_init": True}
    llm = PluggedLLM(model.hf, device="cpu", attention_backend="reference", **text, **options)
    llm.calls, engine = Counter(), llm.engine
    if allocator:
        blocks = engine.scheduler.blocks
        blocks.pool = _AllocatorPool(allocator, blocks.pool.num_blocks, llm.calls)
    if policy:
        engine.scheduler = _PolicyScheduler(policy, engine.scheduler, llm.calls)
    if attention:
        vars(engine.runner.backend)["attention"] = _adapt(attention, model.context, llm.calls)
    return llm


class _AllocatorPool(BlockPool):
    def __init__(
        self, allocator: Callable[[int], BlockAllocator], num_blocks: int, calls: Counter[str]
    ) -> None:
        super().__init__(num_blocks)
        self.allocator, self.calls = allocator(num_blocks), calls

    @property
    def num_free(self) -> int:
        return self.allocator.num_free

    def allocate(self) -> int:
        self.calls["allocator"] += 1
        block = self.allocator.allocate()
        if block not in range(self.num_blocks) or self.reference_count(block):
            raise ValueError(f"The allocator gave out {block!r}, which is not a free block.")
        self._hold(block)
        return block

    def share(self, block: int) -> None:
        self._hold(block)
        if hasattr(self.allocator, "share"):
            self.calls["share"] += 1
            self.allocator.share(block)

    def release(self, block: int, keep_contents: bool) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            del self._references[block]
        if block not in self._references or hasattr(self.allocator, "share"):
            self.calls["allocator"] += 1
            self.allocator.free(block)


class _PolicyScheduler(Scheduler):
    def __init__(self, policy: Policy, old: Scheduler, calls: Counter[str]) -> None:
        super().__init__(old.blocks, old.max_num_seqs, old.token_budget)
        self.policy, self.calls = policy, calls

    def grow(self, sequence: Sequence) -> bool:
        return self.blocks.grow(sequence)

    def free(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.blocks.free(sequence)

    def schedule(self) -> list[Chunk]:
        self.calls["policy"] += 1
        running, waiting = list(self.running), deque(self.waiting)
        live = {*running, *waiting}
        plan = self.policy(running, waiting, self, self.token_budget)
        if Counter([*running, *waiting]) != Counter(live):
            raise ValueError("The policy must keep each sequence in exactly one of the queues.")
        self.running, self.waiting = OrderedDict.fromkeys(running), OrderedDict.fromkeys(waiting)
        if live and not plan:
            raise ValueError("The policy scheduled nothing, so the engine would never finish.")
        chunks = [Chunk(s, s.num_computed, s.num_computed + count) for s, count in plan]
        for chunk in chunks:
            room = min(
                len(chunk.sequence), len(chunk.sequence.block_table) * self.blocks.block_size
            )
            if chunk.sequence not in self.running or not chunk.start < chunk.end <= room:
                raise ValueError("The policy may schedule only known tokens that have blocks.")
        return chunks


def _adapt(attention: Attention, context: int, calls: Counter[str]) -> Callable[..., Tensor]:
    def adapted(
        q: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        calls["attention"] += 1
        tables = torch.repeat_interleave(batch.block_tables, batch.query_starts.diff(), dim=0)
        out = attention(
            q, cache.keys, cache.values, tables, batch.positions, scale, window or context
        )
        return out.flatten(1)

    return adapted
