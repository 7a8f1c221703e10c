"""A checkpoint's tensors, read one at a time so that loading never holds the model twice."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from minipaged.checks import explain_failure
from minipaged.models.source import Source


class Checkpoint:
    """Names lose their "model." or "transformer." prefix, which only some files have."""

    def __init__(self) -> None:
        self._locations: dict[str, tuple[str, Path | None]] = {}
        self._in_memory: dict[str, Tensor] = {}

    @classmethod
    def from_model(cls, model: Any) -> "Checkpoint":
        checkpoint = cls()
        checkpoint._in_memory = dict(model.state_dict())
        if any(tensor.is_meta for tensor in checkpoint._in_memory.values()):
            raise ValueError("Some of the model's weights are offloaded. Pass its name or folder.")
        checkpoint._add(list(checkpoint._in_memory), None)
        return checkpoint

    @classmethod
    def from_files(cls, paths: list[Path]) -> "Checkpoint":
        checkpoint = cls()
        for path in paths:
            with explain_failure(f"Cannot read {path}"):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        checkpoint._add(file.keys(), path)
                else:  # a pickle is read whole, and freed tensor by tensor
                    tensors = torch.load(path, map_location="cpu", weights_only=True)
                    checkpoint._in_memory |= tensors
                    checkpoint._add(list(tensors), None)
        return checkpoint

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def float_dtypes(self) -> set[torch.dtype]:
        """Takes every tensor."""
        tensors = map(self.take, list(self._locations))
        return {tensor.dtype for tensor in tensors if tensor.is_floating_point()}

    def take(self, name: str) -> Tensor:
        """Each tensor can be taken once. It may be a view of a file or a model: copy it."""
        stored_name, path = self._locations.pop(name)
        if path is None:
            return self._in_memory.pop(stored_name).detach()
        # Opened anew each time: pages of a mapped file count as our memory until it is closed.
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored_name)

    def _add(self, names: list[str], path: Path | None) -> None:
        for name in names:
            self._locations[name.removeprefix("model.").removeprefix("transformer.")] = name, path


def find_weight_files(source: Source) -> list[Path]:
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if whole := source.file(filename):
            return [whole]
        if source.file(index := f"{filename}.index.json"):
            with explain_failure(f"Cannot read the weight_map of {index}"):
                names = sorted(set(map(str, source.json(index)["weight_map"].values())))
            return [_shard(source, name) for name in names]
    raise ValueError(f"Found neither model.safetensors nor pytorch_model.bin for {source.name!r}.")


def _shard(source: Source, name: str) -> Path:
    path = source.file(name) if Path(name).name == name else None
    if path is None:
        raise ValueError(f"{source.name!r} lacks {name}, which its index lists.")
    return path
