"""The checks of lesson 3's parts."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from minipaged.learn.course.assembly import Assembly
from minipaged.learn.grading.check import Check, Draw, Mistake
from minipaged.learn.grading.checks.doubles import Sequence, draw_block_size, draw_table
from minipaged.learn.grading.checks.pools import draw_calls, run_calls
from minipaged.learn.grading.checks.tiny_model import generate_in, generate_with_preemption
from minipaged.learn.grading.judge import Case
from minipaged.sequence import blocks_for


def _generate(assembly: Assembly) -> Any:
    return generate_in(3, block_size=3)(assembly), generate_with_preemption(assembly)


def _growing(draw: Draw) -> Case:
    block_size = draw_block_size(draw)
    known = draw.up_to_size(per_size=block_size) + draw.choice([0, 1])
    held = draw.randint(0, blocks_for(known, block_size))
    table, pool = draw_table(draw, held, spare=draw.up_to_size(0))
    computed = draw.randint(0, min(known - 1, held * block_size))
    return {
        "sequence": Sequence("A", draw.tokens(known), computed, table),
        "pool": pool,
        "block_size": block_size,
    }


def _table_and_positions(draw: Draw) -> Case:
    block_size, (table, _) = draw_block_size(draw), draw_table(draw, 1 + draw.up_to_size(0), 5)
    start, end = sorted(draw.sample(range(len(table) * block_size + 1), 2))
    return {"block_table": table, "positions": torch.arange(start, end), "block_size": block_size}


def _writes_and_reads(draw: Draw) -> Case:
    layers, num_blocks, block_size = draw.up_to_size(), 1 + draw.up_to_size(), draw_block_size(draw)
    slots = draw.sample(range(num_blocks * block_size), min(num_blocks, 1 + draw.up_to_size(0)))
    size = (len(slots), draw.heads()[1], draw.up_to_size())
    return {
        "the cache's shape": [layers, num_blocks, block_size, *size[1:]],
        "layer": draw.randrange(layers),
        "slots": torch.tensor(slots),
        "k": draw.tensor(*size),
        "v": draw.tensor(*size),
    }


def _run_cache(cache_class: Any, _: Any, case: Case) -> dict[str, Any]:
    (layers, num_blocks, block_size, kv_heads, head_size), layer, slots, k, v = case.values()
    shape = SimpleNamespace(layers=layers, kv_heads=kv_heads, head_size=head_size)
    cache = cache_class(SimpleNamespace(shape=shape), num_blocks, block_size)
    cache.write(layer, slots, k, v)
    seen = {
        "after `write`, cache.keys": cache.keys.clone(),
        "after `write`, cache.values": cache.values.clone(),
    }
    # Fresh contents, so that `gather` cannot pass by returning what `write` was given.
    cache.keys[:], cache.values[:] = Draw(0).tensor(2, *cache.keys.shape)
    sizes = {"(cache.num_blocks, cache.block_size)": (cache.num_blocks, cache.block_size)}
    return {**seen, "the result of `gather`": cache.gather(layer, slots), **sizes, **case}


CHECKS = {
    "BlockPool": Check(partial(draw_calls, with_sharing=False), [], run_calls, _generate),
    "grow": Check(
        _growing,
        [
            Mistake(
                "A block that is partly filled is still a whole block: round up.",
                " + block_size - 1)",
                ")",
            ),
            Mistake(
                "Tokens that fill their last block exactly need no further one.",
                " + block_size - 1)",
                " + block_size)",
            ),
            Mistake(
                "Count the blocks that it already has.",
                "needed - len(sequence.block_table)",
                "needed",
            ),
            Mistake(
                "It needs slots for all its *known* tokens, not just the computed ones.",
                "len(sequence.token_ids)",
                "sequence.num_computed",
            ),
            Mistake("It may take the very last free block.", "missing > pool", "missing >= pool"),
            Mistake(
                "A prompt can need several blocks at once.",
                "range(missing)",
                "range(min(missing, 1))",
            ),
            Mistake(
                "A prompt can need several blocks at once.",
                "needed - len(sequence.block_table)",
                "min(1, needed - len(sequence.block_table))",
            ),
            Mistake(
                "If the pool has too few, take none at all: count before you allocate.",
                "        return False",
                "        sequence.block_table += [pool.allocate() for _ in range(pool.num_free)]\n"
                "        return False",
            ),
        ],
        generate=_generate,
    ),
    "slots_of": Check(
        _table_and_positions,
        [
            Mistake(
                "Look each logical block up in the table.",
                "torch.tensor(block_table)[logical_blocks]",
                "logical_blocks",
            ),
            Mistake("Add the token's offset within its block.", " + offsets", ""),
            Mistake(
                "A block's first slot is its number times the block size.",
                "physical_blocks * block_size",
                "physical_blocks",
            ),
            Mistake(
                "Add the offset within the block, not the whole position.",
                " + offsets",
                " + positions",
            ),
            Mistake(
                "Use the `block_size` that you are given.",
                "    logical_blocks, offsets =",
                "    block_size = 4\n    logical_blocks, offsets =",
            ),
        ],
        generate=_generate,
    ),
    "PagedCache": Check(
        _writes_and_reads,
        [
            Mistake(
                "`x[slots]` is a copy, so writing into it is lost. Assign to `x[slots]` itself.",
                "[slots] = ",
                "[slots][:] = ",
            ),
            Mistake("Each layer has its own part of the cache: use `layer`.", "[layer]", "[0]"),
            Mistake("The values' cache takes `v`.", "[slots] = v", "[slots] = k"),
            Mistake(
                "A slot is not a block's number. Merge the block and offset axes first.",
                ".flatten(0, 1)",
                "",
            ),
            Mistake(
                "`gather` returns the keys first, and then the values.",
                "keys[slots], values[slots]",
                "values[slots], keys[slots]",
            ),
            Mistake(
                "`gather` keeps the order of `slots`.",
                "keys[slots], values[slots]",
                "keys[slots.sort()[0]], values[slots.sort()[0]]",
            ),
        ],
        run=_run_cache,
        generate=_generate,
    ),
}
