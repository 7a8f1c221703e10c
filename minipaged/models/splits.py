"""The ways in which tensor parallelism can divide a tensor among the ranks."""

from dataclasses import dataclass
from typing import Literal

# Attention is cut between KV heads, and query heads go with theirs. An MLP is cut between units.
By = Literal["heads", "units"]


@dataclass(frozen=True)
class ColumnParallel:
    """A matrix and its bias, cut by output. Each rank computes some of the outputs."""

    by: By
    fused: int = 1  # equal matrices stored as one, each of which is cut on its own


@dataclass(frozen=True)
class RowParallel:
    """A matrix cut by input. Each rank computes a partial sum of every output."""

    by: By


@dataclass(frozen=True)
class PerHead:
    """A vector that is repeated for each head. A rank repeats it for its own heads."""


@dataclass(frozen=True)
class Replicated:
    """Every rank holds all of it."""


Split = ColumnParallel | RowParallel | PerHead | Replicated
# By each module's name in the checkpoint, with * for the number of its layer.
Plan = dict[str, Split]
