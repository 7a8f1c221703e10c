"""What a part's check consists of. Each lesson's file beside this one has a `CHECKS` of them."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minipaged.learn.assembly import Assembly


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

    def heads(self) -> tuple[int, int]:
        """Query heads and KV heads."""
        kv_heads = self.randint(1, min(3, self.size))
        return kv_heads * self.randint(1, min(3, self.size)), kv_heads


@dataclass
class Check:
    make_case: Callable[[Draw], dict[str, Any]]
    mistakes: list[Mistake]
    # (the part, its lesson's module, the case) -> what to compare. By default the part is called,
    # and its result and what became of each argument are compared.
    run: Callable[[Any, Any, dict[str, Any]], dict[str, Any]] | None = None
    # The tokens of a tiny model that uses the part. They must equal the reference's.
    generate: Callable[[Assembly], Any] | None = None
    num_cases: int = 150
    max_lines: int = 50_000


def call(function: Callable[..., Any], case: dict[str, Any]) -> dict[str, Any]:
    return {"the result": function(*case.values()), **case}
