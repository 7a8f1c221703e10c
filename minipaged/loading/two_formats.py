"""Safetensors beside a pickle: two copies of one model, or else two models."""

from pathlib import Path

import torch
from torch import Tensor

from minipaged.loading.checkpoint import open_tensors, short_name
from minipaged.loading.source import Source
from minipaged.loading.weight_files import WeightFiles, refuse_two_saves

SAMPLE_SIZE = 16  # numbers of each tensor. Comparing them all would read the model twice.


def require_same_weights(source: Source, files: WeightFiles) -> None:
    samples = {path: _samples(path) for path in files.paths if files.pickles}
    for pickle in files.pickles:
        pickled = _samples(pickle)
        for path, tensors in samples.items():
            for name, ours in tensors.items():
                if name in pickled and not _are_alike(ours, pickled[name]):
                    refuse_two_saves(source, path.name, f"{pickle.name}, whose {name} differs")


def _samples(path: Path) -> dict[str, Tensor]:
    try:
        readers = open_tensors(path, may_map=True)
    except ValueError:  # such as a Git LFS pointer, which nobody can have meant
        return {}
    return {short_name(name): _sample(read().flatten()) for name, read in readers.items()}


def _sample(numbers: Tensor) -> Tensor:
    return numbers[:: len(numbers) // SAMPLE_SIZE + 1].clone()


def _are_alike(one: Tensor, other: Tensor) -> bool:
    """Either may have been rounded to fewer bits, or each in its own way."""
    if {one.dtype, other.dtype} == {torch.bfloat16, torch.float16} and one.shape == other.shape:
        one, other = one.half().float(), other.half().float()  # float16 has the smaller range
        return torch.allclose(one, other, rtol=torch.finfo(torch.bfloat16).eps, atol=1e-7)
    return torch.equal(one.to(other.dtype), other) or torch.equal(other.to(one.dtype), one)
