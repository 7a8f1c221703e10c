"""What the engine tells its listeners."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from minipaged.engine.request import Choice
from minipaged.memory.manager import Move
from minipaged.sequence import Chunk, Sequence


@dataclass(frozen=True)
class Stepped:
    """Tokens are stored and sampled, and finished choices still hold their blocks.

    These are the engine's live objects: a listener reads them at once and changes nothing.
    """

    chunks: list[Chunk]
    choices: Mapping[Sequence, Choice]  # of every live request, running or waiting
    advanced: Collection[Choice]  # those that sampled
    moves: list[Move]  # made before the forward pass
    forks: Mapping[Choice, list[Choice]]  # made after it: parent -> children
