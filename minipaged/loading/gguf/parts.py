"""The files of one GGUF model, read as one. A large model is split into several."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from minipaged.checks import explain_failure
from minipaged.loading.gguf.header import Header, StoredTensor, read_header
from minipaged.loading.gguf.remote import open_remote
from minipaged.loading.source import Source


class Parts:
    """Only `paths` downloads them."""

    def __init__(self, source: Source, filenames: list[str]) -> None:
        self.source, self.filenames = source, filenames
        if missing := next((name for name in filenames if not source.has(name)), None):
            hint = source.what_it_may_be() if source.is_offline else ""
            raise ValueError(
                f"The model has {len(filenames)} parts, and {source.name!r} lacks {missing}.{hint}"
            )
        headers = [self._read_header(part) for part in range(len(filenames))]
        self.metadata: dict[str, Any] = headers[0].metadata
        self.tensors = {
            name: tensor._replace(part=part)
            for part, header in enumerate(headers)
            for name, tensor in header.tensors.items()
        }
        self._require_one_save(headers)

    def paths(self) -> list[Path]:
        paths = [self.source.file(name) for name in self.filenames]
        if None in paths:
            raise ValueError(f"{self.filenames[paths.index(None)]} has gone since it was opened.")
        self.source.remember_commit()
        return list(filter(None, paths))

    def read_small(self, tensor: StoredTensor) -> bytes:
        with self._open(tensor.part) as file:
            file.seek(tensor.offset)
            return file.read(tensor.nbytes)

    @contextmanager
    def _open(self, part: int) -> Iterator[IO[bytes]]:
        source, name = self.source, self.filenames[part]
        # Offline, `file` downloads nothing, and says why it is missing.
        path = source.file(name) if source.is_folder or source.is_offline else source.cached(name)
        with (
            explain_failure(f"Cannot read {path or f'{name} of {source.name!r}'}"),
            path.open("rb") if path else open_remote(source.name, name, source.revision) as file,
        ):
            yield file

    def _read_header(self, part: int) -> Header:
        with self._open(part) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            return read_header(file, size)

    def _require_one_save(self, headers: list[Header]) -> None:
        """Each part says which it is, of how many, and how many tensors they have in all."""
        count, total = len(headers), sum(len(header.tensors) for header in headers)
        for part, (name, (metadata, _)) in enumerate(zip(self.filenames, headers, strict=True)):
            place = metadata.get("split.no", 0), metadata.get("split.count") or 1
            if count == 1 and place != (0, 1):
                raise ValueError(
                    f"{name} is one of {place[1]} parts. They must keep their names, which end "
                    "like -00001-of-00003.gguf."
                )
            tensors = metadata.get("split.tensors.count", total)
            if place != (part, count) or not tensors == total == len(self.tensors):
                raise ValueError(
                    f"The parts are not from one save: {name} does not fit with the others. "
                    "Download them all again."
                )
