"""What the check of a part or an exercise consists of. The checks themselves are in `checks/`."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minipaged.learn.course.assembly import Assembly


class Mistake(NamedTuple):
    """An edit that turns the reference into a usual wrong answer, and the hint for that answer."""

    hint: str
    old: str
    new: str


class Draw(Random):
    """Seeded inputs. `size` rises from 1 to 6, so that the first failure is a small one."""

    size = 1

    def up_to_size(self, low: int = 1, per_size: int = 1) -> int:
        return self.randint(low, max(low, per_size * self.size))

    def tensor(self, *shape: int) -> Tensor:
        """Numbers with one decimal, so that a small case can be worked by hand."""
        generator = torch.Generator().manual_seed(self.getrandbits(32))
        return torch.randn(shape, generator=generator).round(decimals=1)

    def tokens(self, count: int) -> list[int]:
        return self.choices(range(10), k=count)

    def lengths(self, count: int, per_size: int) -> list[int]:
        return [self.up_to_size(per_size=per_size) for _ in range(count)]

    def heads(self) -> tuple[int, int]:
        """Query heads and KV heads."""
        kv_heads = self.randint(1, min(3, self.size))
        return kv_heads * self.randint(1, min(3, self.size)), kv_heads


def call(function: Callable[..., Any], case: dict[str, Any]) -> dict[str, Any]:
    return {"the result": function(*case.values()), **case}


def run_exactly(answer: Any, _: Any, case: dict[str, Any]) -> dict[str, Any]:
    """The result, with its type, and what became of each argument: later code relies on them."""
    return call(answer, case)


def run_for_value(answer: Any, _: Any, case: dict[str, Any]) -> dict[str, Any]:
    """Only the result's value: to an exercise, 3, 3.0 and tensor(3) are the same answer."""
    result = answer(*case.values())
    try:
        numbers = torch.as_tensor(result, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        return {"the result": result}
    if any(isinstance(each, Tensor) for each in case.values()):
        return {"the result": numbers}
    is_whole = bool((numbers.frac() == 0).all())
    return {"the result": (numbers.long() if is_whole else numbers).tolist()}


@dataclass
class Check:
    make_case: Callable[[Draw], dict[str, Any]]
    mistakes: list[Mistake]
    # (the answer, the module of a part's lesson, the case) -> what to compare
    run: Callable[[Any, Any, dict[str, Any]], dict[str, Any]] = run_exactly
    # The tokens of a tiny model that uses the part. They must equal the reference's.
    generate: Callable[[Assembly], Any] | None = None
    num_cases: int = 150
    max_lines: int = 50_000


def exercise_check(make_case: Callable[[Draw], dict[str, Any]], mistakes: list[Mistake]) -> Check:
    """An exercise may be solved by counting, one token at a time, so it gets more lines."""
    return Check(make_case, mistakes, run_for_value, num_cases=402, max_lines=1_000_000)
