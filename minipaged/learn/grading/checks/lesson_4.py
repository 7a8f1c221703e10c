"""The checks of lesson 4's parts and exercise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from minipaged.learn.grading.check import Check, Draw, Mistake, call, exercise_check
from minipaged.learn.grading.checks.doubles import (
    Sequence,
    draw_block_size,
    draw_table,
    slots_in,
)
from minipaged.learn.grading.checks.tiny_model import generate_with_preemption
from minipaged.learn.grading.judge import Case, Wrong
from minipaged.sequence import blocks_for

LONG_CONTEXT = 64  # with one query, a gather is then larger than anything that a walk makes


def _sums_and_a_block(draw: Draw) -> Case:
    heads, queries, keys, head_size = (1 + draw.up_to_size(0) // 2 for _ in range(4))
    level = draw.choice([0, 0, 120, -120]) if draw.size > 2 else 0  # exp overflows past 88
    best, scores = (
        level + draw.tensor(heads, queries),
        level + draw.tensor(heads, queries, 1 + keys),
    )
    total, mixed = 1 + draw.tensor(heads, queries).abs(), draw.tensor(heads, queries, head_size)
    match draw.choice(["ordinary", "first block", "hidden", "far below"]) if draw.size > 1 else "":
        case "first block":
            best, total, mixed = best - torch.inf, 0 * total, 0 * mixed
        case "hidden":
            scores[:, 0, draw.randint(0, keys) :] = -torch.inf
        case "far below":
            scores -= 200
    return {
        "best": best,
        "total": total,
        "mixed": mixed,
        "scores": scores,
        "v": draw.tensor(heads, 1 + keys, head_size),
    }


def _paged_sequence(
    draw: Draw, queries: int, context_len: int, block_size: int, head_size: int
) -> Case:
    heads, kv_heads = draw.heads() if context_len < LONG_CONTEXT else (4, 2)
    table, _ = draw_table(draw, blocks_for(context_len, block_size), spare=2)
    q, (k, v) = (
        draw.tensor(queries, heads, head_size),
        draw.tensor(2, context_len, kv_heads, head_size),
    )
    scale = draw.choice([1.0, 0.5, 0.2])
    if draw.size > 3 and (level := draw.choice([0, 120, -120])):  # exp overflows past 88
        q[..., 0], k[..., 0] = level / scale, 1
        k[::2, :, 0] = level < 0  # and high scores lie beside low ones
    keys, values = torch.full((2, len(table) + 2, block_size, kv_heads, head_size), torch.nan)
    slots = slots_in(table, block_size)[:context_len]
    keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots] = k, v
    table += [0] * draw.randint(0, draw.size // 2)  # a batch's filler
    return {
        "q": q,
        "keys": keys,
        "values": values,
        "block_table": table,
        "context_len": context_len,
        "scale": scale,
    }


def _sequence_to_walk(draw: Draw) -> Case:
    if draw.size == 6 and draw.random() < 0.2:
        return _paged_sequence(draw, 1, LONG_CONTEXT, block_size=4, head_size=8)
    queries = draw.up_to_size()
    return _paged_sequence(
        draw, queries, queries + draw.up_to_size(0, 2), draw_block_size(draw), draw.up_to_size()
    )


class _LargestNewTensor(TorchFunctionMode):
    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self.given, self.numel = {each.untyped_storage().data_ptr() for each in given}, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.untyped_storage().data_ptr() not in self.given:
            self.numel = max(self.numel, result.numel())
        return result


def _run_walk(walk_table: Any, _: Any, case: Case) -> dict[str, Any]:
    if case["context_len"] < LONG_CONTEXT:
        return call(walk_table, case)
    with _LargestNewTensor([case["keys"], case["values"]]) as largest:
        seen = call(walk_table, case)
    if largest.numel >= 4 * LONG_CONTEXT:
        raise Wrong(
            "It copies many blocks into one tensor. Take one block at a time, and `absorb` it."
        )
    return seen


def _plan(draw: Draw) -> Case:
    block_size, plan = draw_block_size(draw), []
    unused = draw.sample(range(60), 60)
    for name in "ABC"[: 1 + draw.up_to_size(0) // 2][:3]:
        computed, count, later = draw.up_to_size(0), draw.up_to_size(), draw.choice([0, draw.size])
        known = computed + count + later
        table = [unused.pop() for _ in range(blocks_for(known, block_size))]
        plan.append((Sequence(name, draw.tokens(known), computed, table, shows_tokens=True), count))
    return {"plan": plan, "block_size": block_size}


def _query_for_triton(draw: Draw) -> Case:
    """No tile is square, so a mask along the wrong axis raises rather than broadcasts."""
    block_size = [2, 2, 4, 2, 8, 4][draw.size - 1]
    length = draw.randint(block_size + 1, 3 * block_size) if draw.size > 1 else draw.randint(2, 3)
    case = _paged_sequence(draw, 1, length, block_size, head_size=[4, 4, 2, 8, 2, 8][draw.size - 1])
    case["position"] = case.pop("context_len") - 1
    case["query, for each head"] = case.pop("q") * case.pop("scale")
    del case["block_table"][blocks_for(length, block_size) :]
    return case


@contextmanager
def _no_load_after(table: Tensor) -> Iterator[None]:
    """A walk that goes too far, with all its keys masked, shows in no output."""
    from triton.runtime.interpreter import interpreter_builder as builder

    end, load = table.data_ptr() + table.nbytes, builder.create_masked_load

    def checked_load(pointers: Any, mask: Any, *others: Any) -> Any:
        if (mask.data & (pointers.data == end)).any():
            raise Wrong("It reads past the end of the block table. Stop after the query's block.")
        return load(pointers, mask, *others)

    with patch.object(builder, "create_masked_load", checked_load):
        yield


def _run_triton(_: Any, lesson: Any, case: Case) -> dict[str, Any]:
    def with_margins(tensor: Tensor, filler: float) -> Tensor:
        """So that a wrong offset reads NaN, rather than crashing the process."""
        whole = torch.full((tensor.numel() + 2**15,), filler, dtype=tensor.dtype)
        return whole[2**14 : -(2**14)].view(tensor.shape).copy_(tensor)

    keys, values = with_margins(case["keys"], torch.nan), with_margins(case["values"], torch.nan)
    tables = with_margins(torch.tensor([case["block_table"]]), 0)
    batch = lesson.Batch(
        None, None, None, torch.tensor([0, 1]), torch.tensor([case["position"] + 1]), tables
    )
    with _no_load_after(tables):
        output = lesson.triton_attention(case["query, for each head"], keys, values, batch, 1.0)
    return {"the output of all heads' programs": output, "keys": keys, "values": values}


def _two_halves(draw: Draw) -> Case:
    levels = [(0, 0)] if draw.size == 1 else [(0, 0), (200, 200), (-200, -200), (200, 0), (0, 200)]
    best, total = torch.tensor(draw.choice(levels)) + draw.tensor(2), 1 + draw.tensor(2).abs()
    out = draw.tensor(2, draw.up_to_size())
    return {
        "best_a": best[0],
        "total_a": total[0],
        "out_a": out[0],
        "best_b": best[1],
        "total_b": total[1],
        "out_b": out[1],
    }


_UNUSED_SLOTS = "The unused slots of the last block hold NaN, and 0 times NaN is NaN."
_STARTING_BEST = "`best` starts at minus infinity, since all the scores may be far below 0."

CHECKS = {
    "absorb": Check(
        _sums_and_a_block,
        [
            Mistake(
                "The new best is the higher of the old best and this block's.",
                "torch.maximum(best, scores.amax(dim=-1))",
                "scores.amax(dim=-1)",
            ),
            Mistake(
                "Each head and query has its own best: take it over the keys only.",
                "scores.amax(dim=-1)",
                "scores.max()",
            ),
            Mistake("The old `total` must be multiplied by `shrink`.", "total * shrink", "total"),
            Mistake(
                "The old `mixed` must be multiplied by `shrink` too.",
                "mixed * shrink[..., None]",
                "mixed",
            ),
            Mistake(
                "`shrink` is exp(old best - new best), which is at most 1.",
                "best - new_best)",
                "new_best - best)",
            ),
            Mistake(
                "This block's weights are relative to the *new* best.",
                "scores - new_best",
                "scores - best",
            ),
            Mistake(
                "Do not divide by `total` yet. That happens once, after the last block.",
                "new_total, new_mixed",
                "new_total, new_mixed / new_total[..., None]",
            ),
        ],
        generate=generate_with_preemption,
    ),
    "walk_table": Check(
        _sequence_to_walk,
        [
            Mistake(
                "Look each logical block up in the table.",
                "block_table[first // block_size]",
                "first // block_size",
            ),
            Mistake(
                f"{_UNUSED_SLOTS} Do not read them.",
                "min(block_size, context_len - first)",
                "block_size",
            ),
            Mistake(
                "The queries are the *last* tokens of the context, so they do not start at 0.",
                "torch.arange(context_len - queries, context_len)",
                "torch.arange(queries)",
            ),
            Mistake(
                "A query must not see later keys: mask their scores.",
                ".masked_fill(is_later, -torch.inf)",
                "",
            ),
            Mistake(
                "A query also sees the key at its own position.", ") > positions", ") >= positions"
            ),
            Mistake(
                "A key's position includes those of the blocks before it.",
                "torch.arange(first, first + count)",
                "torch.arange(count)",
            ),
            Mistake(
                "Walk the last block too, even if it is only partly filled.",
                "range(0, context_len, ",
                "range(0, context_len - block_size + 1, ",
            ),
            Mistake(
                "Stop at the context length. The table may have filler after it.",
                "range(0, context_len, ",
                "range(0, len(block_table) * block_size, ",
            ),
            Mistake("Multiply the scores by `scale`.", " * scale", ""),
            Mistake("Divide `mixed` by `total` at the end.", "(mixed / total[..., None])", "mixed"),
            Mistake(_STARTING_BEST, "queries), -torch.inf)", "queries), 0.0)"),
            Mistake(
                "Neighbouring query heads share a KV head: use `repeat_interleave`, not `repeat`.",
                "repeat_interleave(group, dim=1)",
                "repeat(1, group, 1)",
            ),
        ],
        run=_run_walk,
        generate=generate_with_preemption,
    ),
    "flatten": Check(
        _plan,
        [
            Mistake(
                "Take `count` tokens. A sequence may know more than this pass computes.",
                "start + count",
                "len(sequence.token_ids)",
            ),
            Mistake(
                "A context length ends with this pass's tokens, not with all that are known.",
                "context_lens.append(end)",
                "context_lens.append(len(sequence.token_ids))",
            ),
            Mistake(
                "A context length includes this pass's tokens.",
                "context_lens.append(end)",
                "context_lens.append(start)",
            ),
            Mistake(
                "A context length includes the tokens that were already stored.",
                "context_lens.append(end)",
                "context_lens.append(count)",
            ),
            Mistake(
                "Positions count from the start of the sequence, not of this pass.",
                "positions += range(start, end)",
                "positions += range(count)",
            ),
            Mistake(
                "`query_starts` has one more entry than there are sequences: the total.",
                "slots, query_starts, context_lens, block_tables\n",
                "slots, query_starts[:-1], context_lens, block_tables\n",
            ),
            Mistake(
                "`query_starts` is a running total, not each sequence's own count.",
                "append(len(token_ids))",
                "append(count)",
            ),
            Mistake(
                "Pad a copy of each table, not the sequence's own.",
                "        block_tables.append(",
                "        table += [0] * (width - len(table))\n        block_tables.append(",
            ),
            Mistake(
                "Fill the short tables up with zeros, so that they make a rectangle.",
                " + [0] * (width - len(table))",
                "",
            ),
        ],
        generate=generate_with_preemption,
    ),
    "triton_walk": Check(
        _query_for_triton,
        [
            Mistake(
                "Look each logical block up in the table.",
                "tl.load(block_table + logical)",
                "logical",
            ),
            Mistake(
                f"{_UNUSED_SLOTS} Mask the load of the values.",
                "values + offsets, mask=visible[:, None], other=0.0",
                "values + offsets",
            ),
            Mistake(
                "Mask the scores too: a key that was loaded as 0 still gets weight.",
                "tl.where(visible, ",
                "tl.where(in_block >= 0, ",
            ),
            Mistake(
                "The query also sees the key at its own position.",
                "in_block <= position",
                "in_block < position",
            ),
            Mistake(
                "Walk every block that starts at or before `position`.",
                "BLOCK_SIZE <= position:",
                "BLOCK_SIZE < position:",
            ),
            Mistake(
                "Compare a key's position with the query's, not its slot: use the logical block.",
                "logical * BLOCK_SIZE + in_block <=",
                "slots <=",
            ),
            Mistake(
                "A slot holds all the KV heads, and ours is number `kv_head` in it.",
                " * KV_HEADS + kv_head",
                "",
            ),
            Mistake(
                "The old `mixed` must be multiplied by `shrink` too.", "mixed * shrink", "mixed"
            ),
            Mistake("Divide `mixed` by `total` at the end.", "mixed / total", "mixed"),
            Mistake(_STARTING_BEST, 'mixed = float("-inf")', "mixed = 0.0"),
            Mistake(
                "The mask of a load must be a column, with one entry for each slot: `[:, None]`.",
                "mask=visible[:, None]",
                "mask=visible",
            ),
        ],
        run=_run_triton,
        num_cases=18,
        max_lines=3000,  # the interpreter is slow
    ),
    "merge_halves": exercise_check(
        _two_halves,
        [
            Mistake(
                "Each total is relative to its own best score: bring both to the same one.",
                "best = torch.maximum(best_a, best_b)",
                "best = best_b = best_a",
            ),
            Mistake(
                "Weigh each half by its total as well.",
                "    best =",
                "    total_a = total_b = 1\n    best =",
            ),
            Mistake(
                "Subtract the larger of the two bests, or the other one's exp can overflow.",
                "torch.maximum(best_a, best_b)",
                "best_a",
            ),
            Mistake(
                "exp(best) overflows float32: subtract the larger best first.",
                "torch.maximum(best_a, best_b)",
                "0",
            ),
        ],
    ),
}
