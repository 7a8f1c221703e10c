"""What the engine asks of a model's weight files, whether Transformers saved them or llama.cpp."""

from pathlib import Path
from typing import NamedTuple, Protocol

from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.source import Source
from minipaged.loading.two_formats import require_same_weights
from minipaged.loading.weight_files import find_weight_files


class Quantized(NamedTuple):
    """The part of a model that is stored quantised."""

    weights: int = 0
    stored_bytes: int = 0


class StoredWeights(Protocol):
    def paths(self) -> list[Path]:
        """They are downloaded if need be."""

    def stored_bytes(self) -> int: ...
    def quantized(self) -> Quantized: ...
    def checkpoint(self) -> Checkpoint: ...


class TransformersFiles(NamedTuple):
    source: Source

    def paths(self) -> list[Path]:
        return find_weight_files(self.source).paths

    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths())

    def quantized(self) -> Quantized:
        return Quantized()

    def checkpoint(self) -> Checkpoint:
        files = find_weight_files(self.source)
        require_same_weights(self.source, files)
        return Checkpoint.from_files(files)
