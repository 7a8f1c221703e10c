"""Driving a learner's pool through a series of calls, and holding it to its rules."""

from collections import Counter
from typing import Any

from minipaged.learn.grading.check import Draw
from minipaged.learn.grading.judge import Case, Wrong


def draw_calls(draw: Draw, with_sharing: bool) -> Case:
    """Blocks are named by letter, since a pool may hand them out in any order."""
    num_blocks, calls = draw.up_to_size() if draw.size < 6 else draw.choice([3, 70]), []
    verbs = ["allocate", "allocate", "free", "free"] + (["share"] if with_sharing else [])
    held: list[str] = []
    for index in range(draw.up_to_size(2, per_size=4)):
        verb = draw.choice(verbs)
        if verb == "allocate" or not held:
            name = chr(ord("a") + index)
            calls.append(f"{name} = allocate()")
            held += [name] if len(set(held)) < num_blocks else []
        else:
            calls.append(f"{verb}({(name := draw.choice(held))})")
            (held.append if verb == "share" else held.remove)(name)
    return {"num_blocks": num_blocks, "calls": calls}


def run_calls(pool_class: Any, _: Any, case: Case) -> dict[str, Any]:
    num_blocks = case["num_blocks"]
    pool = pool_class(num_blocks)
    blocks: dict[str, int] = {}
    counts: Counter[int] = Counter()
    for name in ("allocate", "free", "share", "count"):
        if not callable(getattr(pool, name, print)):
            raise Wrong(f"Your attribute `self.{name}` hides the method `{name}`. Rename it.")
    _require_counts(pool, counts, num_blocks, "At the start")
    for call in case["calls"]:
        if call.startswith("share"):
            pool.share(blocks[call[-2]])
            counts[blocks[call[-2]]] += 1
        elif call.startswith("free"):
            pool.free(blocks[call[-2]])
            counts -= Counter([blocks[call[-2]]])
        elif len(counts) < num_blocks:
            blocks[call[0]] = _allocate(pool, counts, num_blocks)
        else:
            _require_refusal(pool)
        _require_counts(pool, counts, num_blocks, f"After `{call}`")
    pool_class(num_blocks + 1).allocate()
    _require_counts(
        pool, counts, num_blocks, "Two pools must not share their state. After another was used"
    )
    return {}


def _allocate(pool: Any, counts: Counter[int], num_blocks: int) -> int:
    block = pool.allocate()
    if type(block) is not int or block not in range(num_blocks):
        raise Wrong(
            f"`allocate` returned {block!r}, but the blocks are the ints 0 to {num_blocks - 1}."
        )
    if block in counts:
        raise Wrong(f"`allocate` returned block {block}, which somebody still holds.")
    counts[block] = 1
    return block


def _require_refusal(pool: Any) -> None:
    try:
        outcome = f"returned {pool.allocate()!r}"
    except MemoryError:
        return
    except Exception as error:
        outcome = f"raised {type(error).__name__}"
    raise Wrong(f"With no block free, `allocate` must raise MemoryError, but it {outcome}.")


def _require_counts(pool: Any, counts: Counter[int], num_blocks: int, when: str) -> None:
    if callable(pool.num_free):
        raise Wrong("`num_free` is read with no brackets: keep the `@property` above it.")
    if pool.num_free != num_blocks - len(counts):
        raise Wrong(
            f"{when}, `num_free` is {pool.num_free!r}, but should be {num_blocks - len(counts)}."
        )
    for block in range(num_blocks if type(pool).__name__ == "CountingPool" else 0):
        if (count := pool.count(block)) != counts[block]:
            raise Wrong(f"{when}, `count({block})` is {count!r}, but should be {counts[block]}.")
