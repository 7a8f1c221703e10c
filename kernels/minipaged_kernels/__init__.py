"""The arithmetic of a decoder, behind one interface. Nothing here knows about the engine."""

from minipaged_kernels.interface import (
    Activation,
    Array,
    Backend,
    Batch,
    Draw,
    Graphs,
    KVCache,
    Linear,
)

__all__ = ["Activation", "Array", "Backend", "Batch", "Draw", "Graphs", "KVCache", "Linear"]
