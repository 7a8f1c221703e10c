"""The arithmetic of a decoder, behind one interface. Nothing here knows about the engine."""

from minipaged_kernels.interface import (
    Activation,
    Array,
    Backend,
    Batch,
    Draw,
    Experts,
    Graphs,
    KVCache,
    Linear,
    Routing,
    StateCache,
)

__all__ = [
    "Activation",
    "Array",
    "Backend",
    "Batch",
    "Draw",
    "Experts",
    "Graphs",
    "KVCache",
    "Linear",
    "Routing",
    "StateCache",
]
