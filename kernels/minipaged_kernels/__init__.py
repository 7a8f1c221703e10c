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
    zeros_like,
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
    "zeros_like",
]
