"""A schedule becomes a forward pass: the flat batch, graphs, devices and the size of the pool."""

from minipaged.runner.runner import Runner, flatten

__all__ = ["Runner", "flatten"]
