"""The start of a GGUF file: its keys and values, and where each tensor lies.

The `gguf` package has a reader too. But it needs the whole file, believes every count, and takes a
gigabyte for a large vocabulary.
"""

import math
import struct
from typing import IO, Any, NamedTuple

import numpy as np

from minipaged import checks
from minipaged.loading.checkpoint import LFS_POINTER

MAGIC = b"GGUF"
# A value's type, by its number in the file, as `struct` spells it.
NUMBERS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
FLOAT32, STRING, ARRAY = 6, 8, 9
# Far beyond any real file's, and small enough that a damaged count costs little.
MOST_HEADER_BYTES, MOST_ITEMS, MOST_ENTRIES = 2**27, 2**22, 2**16
CUT_OFF = "Is it a download that was cut off?"


class StoredTensor(NamedTuple):
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    row_bytes: int
    offset: int
    part: int = 0  # which of a split model's files holds it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(file: IO[bytes], size: int) -> Header:
    """Every tensor is known to lie within the file's `size` bytes."""
    _check_start(file.read(len(LFS_POINTER)))
    file.seek(8)
    reader = _Reader(file, size)
    tensor_count, key_count = reader.count(MOST_ENTRIES), reader.count(MOST_ENTRIES)
    metadata = _unique([(reader.string(), reader.value()) for _ in range(key_count)])
    tensors = _unique([reader.tensor() for _ in range(tensor_count)])

    alignment = checks.integer("general.alignment", metadata.get("general.alignment", 32), 1)
    start = end = file.tell() + -file.tell() % alignment
    for name, tensor in tensors.items():  # each follows the last, so a wrong shape or type shows
        end += -end % alignment
        if start + tensor.offset != end:
            raise ValueError(f"it is damaged: tensor {name!r} does not begin where the last ends.")
        tensors[name] = tensor._replace(offset=end)
        end += tensor.nbytes
    if tensors and end > size:
        raise ValueError(f"it has {size:,} bytes, and its tensors need {end:,}. {CUT_OFF}")
    return Header(metadata, tensors)


def _check_start(start: bytes) -> None:
    if start == LFS_POINTER:
        raise ValueError("it is only a Git LFS pointer. Run `git lfs pull`.")
    if start.lstrip().startswith(b"<"):
        raise ValueError("it is a web page. Download the file itself, not the page about it.")
    if len(start) < 8:
        raise ValueError(f"it has only {len(start)} bytes. {CUT_OFF}")
    if not start.startswith(MAGIC):
        raise ValueError(f"it is not a GGUF file: it begins with {start[:4]!r}.")
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        raise ValueError("it is big-endian, which is not supported.")
    if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        raise ValueError(f"it is of GGUF version {version}, and only 2 and 3 are supported.")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it is damaged: it has {name[:80]!r} twice.")
        found[name] = value
    return found


class _Reader:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self.file, self.left = file, min(size, MOST_HEADER_BYTES) - file.tell()

    def read(self, size: int) -> bytes:
        self.left -= size
        if self.left < 0 or len(data := self.file.read(size)) < size:
            raise ValueError(f"its header is damaged, or goes on past the file's end. {CUT_OFF}")
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little")

    def count(self, most: int, size: int = 8) -> int:
        if (count := self.integer(size)) > most:
            raise ValueError(f"it is damaged: its header has a list of {count:,} items.")
        return count

    def string(self) -> str:
        return self.read(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == ARRAY:
            return self.values(self.integer(4), self.count(MOST_ITEMS))
        (value,) = self.values(kind, 1)
        return float(str(np.float32(value))) if kind == FLOAT32 else value  # 0.6, not 0.60000002

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind not in NUMBERS:
            raise ValueError(f"it is damaged: its header has a value of type {kind}.")
        layout = struct.Struct(f"<{count}{NUMBERS[kind]}")
        return list(layout.unpack(self.read(layout.size)))

    def tensor(self) -> tuple[str, StoredTensor]:
        name = self.string()
        shape = tuple(reversed([self.integer(8) for _ in range(self.count(4, size=4))]))
        kind, block, block_bytes = _tensor_type(name, self.integer(4))
        if not shape or 0 in shape or shape[-1] % block:
            raise ValueError(f"it is damaged: tensor {name!r} of {kind} cannot be {shape}.")
        return name, StoredTensor(kind, shape, shape[-1] // block * block_bytes, self.integer(8))


def _tensor_type(tensor: str, number: int) -> tuple[str, int, int]:
    """Its name, and the weights and the bytes of a block."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # other models run without it

    if number not in GGML_QUANT_SIZES:
        raise ValueError(
            f"tensor {tensor!r} has type number {number}, which is not supported. It may be from "
            "a fork of llama.cpp, or a newer one. Choose a file such as Q4_K_M or Q8_0."
        )
    kind = GGMLQuantizationType(number)
    return kind.name, *GGML_QUANT_SIZES[kind]
