"""The arithmetic of a decoder, behind one interface. Nothing here knows about the engine."""

from minipaged_kernels.interface import Activation, Backend, Batch, Draws, KVCache, Linear

__all__ = ["Activation", "Backend", "Batch", "Draws", "KVCache", "Linear"]
