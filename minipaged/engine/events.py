"""What the engine tells its listeners."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from minipaged.engine.request import Branch
from minipaged.memory.manager import Move
from minipaged.sequence import Chunk, Sequence


@dataclass(frozen=True)
class Stepped:
    """Tokens are stored and sampled, and finished choices still hold their blocks.

    These are the engine's live objects: a listener reads them at once and changes nothing.
    """

    chunks: list[Chunk]
    choices: Mapping[Sequence, Branch]  # every live choice and beam, running or waiting
    advanced: Collection[Branch]  # those that sampled
    moves: list[Move]  # made before the forward pass
    forks: Mapping[Branch, list[Branch]]  # made after it: parent -> children
    start_time: float  # by `time.monotonic`
