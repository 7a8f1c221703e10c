"""A checkpoint's tensors, read one at a time so that loading never holds the model twice."""

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import safe_open
from torch import Tensor

from minipaged.checks import explain_failure
from minipaged.loading.weight_files import WeightFiles
from minipaged.models.weights import as_floats, refuse_if_quantised
from minipaged_kernels.matrices import Matrix

Reader = Callable[[], Tensor]

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to a name.
WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_forward_module|_\w+_wrapped_module)\.")
BODY = re.compile(r"^((model|transformer)\.)+")  # which only some files have
LFS_POINTER = b"version https://git-lfs"
BYTES_PER_OPENING = 2**25


class Checkpoint:
    """Tensors by their short names, such as "layers.0.mlp.up_proj.weight"."""

    def __init__(self, readers: Mapping[str, Callable[[], Matrix]]) -> None:
        self.readers: dict[str, Callable[[], Any]] = {}  # tensors, but for a GGUF file's
        self.full_names: dict[str, str] = {}  # as Transformers saves them
        prefix = _wrapper_prefix([WRAPPER.sub("", name) for name in readers])
        self.is_wrapped = False  # then Transformers could not read the files as they are
        for name, reader in readers.items():  # "module.net.model.norm.weight"
            plain = WRAPPER.sub("", name)  # "net.model.norm.weight", with the prefix "net."
            short = short_name(plain.removeprefix(prefix))  # "norm.weight"
            body = plain.removesuffix(short).removesuffix(".").rpartition(".")[2]  # "model"
            is_in_body = body in ("model", "transformer") and "lm_head" not in short
            full = f"{body}.{short}" if is_in_body else short  # "model.norm.weight"
            if short in self.readers:
                raise ValueError(f"The checkpoint has {short!r} twice, under different prefixes.")
            self.readers[short], self.full_names[short] = reader, full
            self.is_wrapped |= name != full

    @classmethod
    def from_model(cls, model: Any) -> "Checkpoint":
        tensors = model.state_dict()
        if any(tensor.is_meta for tensor in tensors.values()):
            raise ValueError("Some of the model's weights are offloaded. Pass its name or folder.")
        return cls({name: tensor.detach for name, tensor in tensors.items()})

    @classmethod
    def from_files(cls, files: WeightFiles) -> "Checkpoint":
        readers: dict[str, Reader] = {}
        for path in files.paths:
            for name, reader in open_tensors(path).items():
                if name in readers and not torch.equal(readers[name](), reader()):
                    raise ValueError(
                        f"The shards are from two saves: {path.name} and an earlier one hold "
                        f"different values of {name!r}."
                    )
                readers[name] = reader
        return cls(readers)

    def __contains__(self, name: str) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        """The names that have not been taken."""
        return iter(list(self.readers))

    def take(self, name: str) -> Matrix:
        """Each tensor can be taken once. It may be a view of a file or a model: copy it."""
        if name not in self.readers:
            refuse_missing(name)
        tensor = self.readers.pop(name)()
        if name.endswith(".weight"):  # a saved mask or counter may rightly be integers
            refuse_if_quantised(name, tensor)
        return tensor

    def take_floats(self, name: str) -> Tensor:
        return as_floats(self.take(name))

    def take_unread(self, name: str) -> tuple[Tensor, Reader]:
        """The tensor's shape and dtype, on the meta device, and what reads it at any later time."""
        reader, stored = self.readers[name], self.take(name)
        dtype = stored.dtype if isinstance(stored, Tensor) else torch.float32
        return torch.empty(stored.shape, dtype=dtype, device="meta"), lambda: as_floats(reader())


def refuse_missing(name: str) -> NoReturn:
    raise ValueError(f"The checkpoint has no tensor {name!r}, which its config calls for.")


def short_name(name: str) -> str:
    return BODY.sub("", WRAPPER.sub("", name))


def open_tensors(path: Path, may_map: bool = False) -> dict[str, Reader]:
    with explain_failure(f"Cannot read {path}"):
        with path.open("rb") as start:
            if start.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ValueError("it is only a Git LFS pointer. Run `git lfs pull`.")
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                read = _MappedFile(path).read
                return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118
        # A pickle is read whole, and freed tensor by tensor. Mapping suits reading little of it.
        mmap = may_map and zipfile.is_zipfile(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        readers = {name: each.detach for name, each in tensors.items() if isinstance(each, Tensor)}
        if tensors and not readers:
            raise ValueError(f"it holds {list(tensors)[:5]}. Save the model's state_dict alone.")
        return dict(readers)


class _MappedFile:
    """Pages of a mapped file count as our memory until it is closed, so it is often opened anew.

    Not for every tensor: each opening parses the header, which may list thousands of experts.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.handed_out = path, 0
        self.file: Any = None

    def read(self, name: str) -> Tensor:
        self.file = self.file or safe_open(self.path, "pt")
        tensor = self.file.get_tensor(name)
        self.handed_out += tensor.nbytes
        if self.handed_out > BYTES_PER_OPENING:
            self.file, self.handed_out = None, 0
        return tensor


def _wrapper_prefix(names: list[str]) -> str:
    """A model has several parts, so what all names begin with belongs to something around it."""
    prefix = ""
    for parts in zip(*(name.split(".")[:-2] for name in names), strict=False):
        # OPT is the exception: its body has one part, the decoder.
        if len(set(parts)) > 1 or parts[0] == "decoder":
            break
        prefix += f"{parts[0]}."
    return prefix
