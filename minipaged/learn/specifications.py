"""Each short exercise: random inputs, a slow but obvious specification, and the usual mistakes.

Some are in no lesson any more. They are still graded, in notebooks of the first release.
"""

import math
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minipaged.sequence import blocks_for


class Exercise(NamedTuple):
    lesson: int
    make_case: Callable[[Random], tuple[Any, ...]]
    specification: Callable[..., Any]
    mistakes: dict[str, Callable[..., Any]]  # hint -> what someone who needs it would compute


def _numbers(rng: Random, low: int, high: int, count: int | None = None) -> list[int]:
    return [rng.randint(low, high) for _ in range(count or rng.randint(2, 5))]


def _tensor(rng: Random, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return torch.randn(shape, generator=generator).round(decimals=1)


def _tokens_fed(prompt: int, new: int, cached: bool) -> int:
    return prompt + new - 1 if cached else sum(prompt + known for known in range(new))


def _users(memory: int, weights: int, context: int, *per_token: int) -> int:
    layers, kv_heads, head_size, number_bytes = per_token
    return (memory - weights) // (context * 2 * layers * kv_heads * head_size * number_bytes)


def _pad_cells(prompts: list[int], answers: list[int]) -> int:
    return sum(max(prompts) - p + max(answers) - a for p, a in zip(prompts, answers, strict=True))


def _right_padded(rng: Random) -> tuple[Tensor, Tensor]:
    width = rng.randint(2, 6)
    lengths = torch.tensor(_numbers(rng, 1, width, rng.randint(1, 5)))
    logits = _tensor(rng, len(lengths), width, rng.randint(2, 4))
    return logits, (torch.arange(width) < lengths[:, None]).long()


def _table_and_span(rng: Random) -> tuple[list[int], int, int, int]:
    size = rng.choice([3, 4, 16])
    start, end = sorted(rng.sample(range(4 * size + 1), 2))
    return rng.sample(range(20), 4), start, end, size


def _slots(table: list[int], size: int) -> list[int]:
    return [block * size + offset for block in table for offset in range(size)]


def _growing(rng: Random) -> tuple[int, int, int]:
    size, known = rng.choice([2, 3, 4, 16]), rng.randint(1, 50)
    return rng.randint(0, known // size + 2), known, size


def _two_halves(rng: Random) -> tuple[Tensor, ...]:
    levels = rng.choice([(0, 0), (0, 0), (200, 200), (-200, -200), (200, 0), (0, 200)])
    best, total = torch.tensor(levels) + _tensor(rng, 2), 1 + _tensor(rng, 2).abs()
    out = _tensor(rng, 2, rng.randint(1, 4))
    return best[0], total[0], out[0], best[1], total[1], out[1]


def _blend(a: Tensor, out_a: Tensor, b: Tensor, out_b: Tensor) -> Tensor:
    return (a * out_a.to(a.dtype) + b * out_b.to(a.dtype)) / (a + b)


def _table_and_window(rng: Random) -> tuple[list[int], int, int, int]:
    size = rng.choice([1, 2, 3, 4, 16])
    return rng.sample(range(20), 6), rng.randrange(6 * size), size, rng.randint(1, 3 * size)


def _blocks_of(table: list[int], size: int, first: int, last: int) -> list[int]:
    return list(dict.fromkeys(table[key // size] for key in range(max(first, 0), last + 1)))


def _split_budget(needs: list[int], budget: int) -> list[int]:
    owners = [index for index, need in enumerate(needs) for _ in range(need)][:budget]
    return [owners.count(index) for index in range(len(needs))]


def _whole_prompts_only(needs: list[int], budget: int) -> list[int]:
    counts: list[int] = []
    for need in needs:
        counts.append(need if sum(counts) + need <= budget else 0)
    return counts


def _crowded(rng: Random) -> tuple[list[int], int, int]:
    held, free = _numbers(rng, 1, 4), rng.randint(0, 3)
    return held, free, rng.randint(1, free + sum(held) - 1)


def _victims(held: list[int], free: int, needed: int) -> int:
    enough = (n for n in range(len(held)) if free + sum(held[len(held) - n :]) >= needed)
    return next(enough, len(held))


def _blocks_held(prompt: int, answers: list[int], size: int) -> int:
    """Name each block by its place, and by its owner if an answer wrote into it."""
    return len(
        {
            (start, owner if start + size > prompt else None)
            for owner, answer in enumerate(answers)
            for start in range(0, prompt + answer, size)
        }
    )


def _alike(rng: Random) -> tuple[list[int], list[int], int]:
    earlier = _numbers(rng, 0, 9, rng.randint(1, 12))
    prompt = [token if rng.random() < 0.9 else 99 for token in earlier[: rng.randint(1, 12)]]
    return prompt + rng.choice([[], _numbers(rng, 0, 9)]), earlier, rng.randint(1, 4)


def _cached_tokens(prompt: list[int], earlier: list[int], size: int) -> int:
    return max(n for n in range(0, len(prompt), size) if prompt[:n] == earlier[:n])


def _blocks_alike(prompt: list[int], earlier: list[int], size: int) -> int:
    ends = range(size, len(prompt), size)
    return sum(size for n in ends if prompt[n - size : n] == earlier[n - size : n])


def _past_answers(rng: Random) -> tuple[list[int], int]:
    if rng.random() < 0.05:  # 28 / 100 * 25 is a little over 7 in floating point
        return rng.sample(range(1, 99), 25), rng.choice([28, 56])
    return _numbers(rng, 1, 300, rng.randint(4, 12)), rng.randint(1, 100)


def _learned_guess(past: list[int], percent: int) -> int:
    return min(n for n in past if 100 * sum(each <= n for each in past) >= percent * len(past))


def _buddy(slots: int) -> int:
    return min(2**power for power in range(13) if 2**power >= slots)


def _reservation(rng: Random) -> tuple[int, int, int, int]:
    context = rng.choice([16, 40, 100, 2048])
    prompt, answer = _numbers(rng, 1, context // 2, 2)
    return prompt, answer, answer + rng.randint(0, context), context


def _demand(rng: Random) -> tuple[int, int, int, int]:
    speed = rng.randint(2, 30)
    return rng.randint(1, 300), speed, rng.randint(speed, 20 * speed), rng.randint(1, 20)


def _deal(count: int, ranks: int) -> list[int]:
    return [len(range(rank, count, ranks)) for rank in range(ranks)]


EXERCISES = {
    "tokens_fed": Exercise(
        1,
        lambda rng: (rng.randint(1, 50), rng.randint(1, 20), rng.random() < 0.5),
        _tokens_fed,
        {
            "The last new token is sampled, but never fed back in.": (
                lambda prompt, new, cached: _tokens_fed(prompt, new + bool(cached), cached)
            ),
            "Without a cache, the first pass feeds the prompt alone.": (
                lambda p, new, cached: _tokens_fed(p + (not cached), new, cached)
            ),
            "Without a cache, the input grows by a token at every pass.": (
                lambda prompt, new, cached: prompt + new - 1 if cached else prompt * new
            ),
        },
    ),
    "worst_case_users": Exercise(
        1,
        lambda rng: (
            rng.randint(40, 80) * 10**9,
            rng.randint(5, 30) * 10**9,
            *(rng.choice(each) for each in ([1024, 4096], [12, 32], [2, 8], [64, 128], [2, 4])),
        ),
        _users,
        {
            "Each token stores a key and a value: a factor of 2 is missing.": (
                lambda memory, weights, *rest: _users(2 * memory, 2 * weights, *rest)
            ),
            "A number takes `bytes_per_number` bytes.": lambda *case: _users(*case[:-1], 1),
            "The weights take their share of the memory first.": (
                lambda memory, weights, *rest: _users(memory, 0, *rest)
            ),
        },
    ),
    "pad_cells": Exercise(
        2,
        lambda rng: (_numbers(rng, 1, 20, users := rng.randint(1, 5)), _numbers(rng, 1, 20, users)),
        _pad_cells,
        {
            "A finished answer is padded too, until the longest one ends.": (
                lambda prompts, answers: _pad_cells(prompts, [0] * len(prompts))
            ),
            "An answer's last token has no cell, in the longest row or in any other.": (
                lambda prompts, answers: _pad_cells(prompts, answers) + len(prompts)
            ),
            "The prompts are padded too, to the longest of them.": (
                lambda prompts, answers: _pad_cells([0] * len(prompts), answers)
            ),
            "The longest prompt and the longest answer need not be in the same row.": (
                lambda ps, answers: _pad_cells(list(map(int.__add__, ps, answers)), [0] * len(ps))
            ),
        },
    ),
    "last_logits": Exercise(
        2,
        _right_padded,
        lambda logits, mask: torch.stack([logits[i][row == 1][-1] for i, row in enumerate(mask)]),
        {
            "With padding on the right, the last column is PAD.": lambda logits, _: logits[:, -1],
            "Each row has its own length.": lambda logits, mask: logits[:, mask.sum(1).max() - 1],
            "A row of n tokens ends at index n - 1.": (
                lambda logits, mask: logits[range(len(mask)), mask.sum(1)]
            ),
        },
    ),
    "slot_mapping": Exercise(
        3,
        _table_and_span,
        lambda table, start, end, size: _slots(table, size)[start:end],
        {
            "Those are logical slots: look each block up in the table.": (
                lambda table, start, end, size: list(range(start, end))
            ),
            "A block's first slot is its number times the block size.": (
                lambda table, a, b, size: [table[p // size] + p % size for p in range(a, b)]
            ),
            "Positions count from the start of the sequence, not of this chunk.": (
                lambda table, start, end, size: _slots(table, size)[: end - start]
            ),
        },
    ),
    "blocks_to_add": Exercise(
        3,
        _growing,
        lambda held, known, size: max(0, blocks_for(known, size) - held),
        {
            "A partly filled block is still a whole block: round up.": (
                lambda held, known, size: max(0, known // size - held)
            ),
            "Tokens that fill their last block exactly need no further one.": (
                lambda held, known, size: max(0, known // size + 1 - held)
            ),
            "A table that is already long enough needs 0 blocks, not fewer.": (
                lambda held, known, size: blocks_for(known, size) - held
            ),
        },
    ),
    "merge_halves": Exercise(
        4,
        _two_halves,
        lambda ba, ta, oa, bb, tb, ob: _blend(
            ba.double().exp() * ta, oa, bb.double().exp() * tb, ob
        ),
        {
            "Each total is relative to its own best score: bring both to the same one.": (
                lambda ba, ta, oa, bb, tb, ob: _blend(ta, oa, tb, ob)
            ),
            "Weigh each half by its total as well.": (
                lambda ba, ta, oa, bb, tb, ob: _blend(ba.double().exp(), oa, bb.double().exp(), ob)
            ),
            "Subtract the larger of the two bests, or the other one's exp can overflow.": (
                lambda ba, ta, oa, bb, tb, ob: _blend(ta, oa, (bb - ba).exp() * tb, ob)
            ),
            "exp(best) overflows float32: subtract the larger best first.": (
                lambda ba, ta, oa, bb, tb, ob: _blend(ba.exp() * ta, oa, bb.exp() * tb, ob)
            ),
        },
    ),
    "blocks_in_window": Exercise(
        4,
        _table_and_window,
        lambda table, at, size, window: _blocks_of(table, size, at - window + 1, at),
        {
            "The window includes the token itself, so it starts one key later.": (
                lambda table, at, size, window: _blocks_of(table, size, at - window, at)
            ),
            "Blocks that lie wholly before the window are not needed.": (
                lambda table, at, size, window: _blocks_of(table, size, 0, at)
            ),
            "Those are logical blocks: look them up in the table.": (
                lambda table, at, size, window: _blocks_of([*range(6)], size, at - window + 1, at)
            ),
        },
    ),
    "split_budget": Exercise(
        5,
        lambda rng: (_numbers(rng, 1, 12), rng.randint(1, 25)),
        _split_budget,
        {
            "A prompt that does not fit is split, not skipped.": _whole_prompts_only,
            "Those that are left out get 0, and stay in the list.": (
                lambda needs, budget: [count for count in _split_budget(needs, budget) if count]
            ),
            "The budget is for the whole step: subtract what each sequence takes.": (
                lambda needs, budget: [min(need, budget) for need in needs]
            ),
        },
    ),
    "count_victims": Exercise(
        5,
        _crowded,
        _victims,
        {
            "The youngest goes first, and it is last in the list.": (
                lambda held, free, needed: _victims(held[::-1], free, needed)
            ),
            "Exactly `needed` free blocks are enough.": (
                lambda held, free, needed: _victims(held, free, needed + 1)
            ),
            "Blocks that are already free count too.": (
                lambda held, free, needed: _victims(held, 0, needed)
            ),
        },
    ),
    "blocks_held": Exercise(
        6,
        lambda rng: (rng.randint(1, 30), _numbers(rng, 1, 12), rng.choice([3, 4, 16])),
        _blocks_held,
        {
            "The prompt's full blocks are held once, not once for each sample.": (
                lambda prompt, answers, size: sum(blocks_for(prompt + n, size) for n in answers)
            ),
            "A sample's own blocks also hold the prompt's last, partly filled part.": (
                lambda p, answers, size: p // size + sum(blocks_for(n, size) for n in answers)
            ),
            "A prompt's partly filled block is copied: each sample goes on writing in its own.": (
                lambda prompt, answers, size: sum(blocks_for(n, size) for n in [prompt, *answers])
            ),
        },
    ),
    "cached_tokens": Exercise(
        6,
        _alike,
        _cached_tokens,
        {
            "The last token is always computed, since its logits are needed.": (
                lambda prompt, earlier, size: _cached_tokens([*prompt, -1], earlier, size)
            ),
            "Only whole blocks are cached.": (
                lambda prompt, earlier, size: _cached_tokens(prompt, earlier, 1)
            ),
            "K/V depends on all the tokens before it: stop at the first miss.": _blocks_alike,
        },
    ),
    "learned_guess": Exercise(
        7,
        _past_answers,
        _learned_guess,
        {
            "The past lengths are not in order: sort them first.": (
                lambda past, percent: past[blocks_for(percent * len(past), 100) - 1]
            ),
            "A float such as 0.28 is not exact, so `ceil` can go one too far. Divide last.": (
                lambda past, percent: sorted(past)[math.ceil(percent / 100 * len(past)) - 1]
            ),
            "The nth smallest length is at index n - 1.": (
                lambda past, percent: sorted(past)[blocks_for(percent * len(past), 100)]
            ),
            "To cover at least that share, round the count of answers up.": (
                lambda past, percent: sorted(past)[percent * len(past) // 100 - 1]
            ),
        },
    ),
    "buddy_waste": Exercise(
        7,
        _reservation,
        lambda prompt, answer, guess, context: (
            (reserved := min(prompt + guess, context)) - prompt - answer,
            _buddy(reserved) - reserved,
        ),
        {
            "A reservation never exceeds the context.": (
                lambda p, answer, guess, _: (guess - answer, _buddy(p + guess) - p - guess)
            ),
            "A size that is already a power of two is not rounded up.": (
                lambda prompt, answer, guess, context: (
                    (reserved := min(prompt + guess, context)) - prompt - answer,
                    _buddy(reserved + 1) - reserved,
                )
            ),
            "The allocator's rounding is external waste: leave it out of the internal.": (
                lambda prompt, answer, guess, context: (
                    _buddy(reserved := min(prompt + guess, context)) - prompt - answer,
                    _buddy(reserved) - reserved,
                )
            ),
        },
    ),
    "replicas_needed": Exercise(
        8,
        _demand,
        lambda users, speed, total, fit: blocks_for(users, min(total // speed, fit)),
        {
            "Memory is a ceiling too: a replica serves the lower of the two.": (
                lambda users, speed, total, fit: blocks_for(users, total // speed)
            ),
            "Speed is a ceiling too: a replica serves the lower of the two.": (
                lambda users, speed, total, fit: blocks_for(users, fit)
            ),
            "A user cannot be split between replicas: count whole users for each.": (
                lambda users, speed, total, fit: max(
                    blocks_for(users * speed, total), blocks_for(users, fit)
                )
            ),
            "The users who are left over need a replica too: round up.": (
                lambda users, speed, total, fit: users // min(total // speed, fit)
            ),
        },
    ),
    "heads_per_rank": Exercise(
        8,
        lambda rng: ((kv := rng.randint(3, 9)) * rng.randint(1, 4), kv, rng.randint(1, kv)),
        lambda heads, kv, ranks: [n * heads // kv for n in _deal(kv, ranks)],
        {
            "Query heads that share a KV head must stay together.": (
                lambda heads, kv, ranks: _deal(heads, ranks)
            ),
            "Count the query heads, not the KV heads.": lambda heads, kv, ranks: _deal(kv, ranks),
            "The KV heads that are left over need a rank too.": (
                lambda heads, kv, ranks: [kv // ranks * (heads // kv)] * ranks
            ),
        },
    ),
}
