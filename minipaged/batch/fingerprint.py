"""Telling one model from another by what its files hold, without reading all of its weights."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from minipaged.loading.checkpoint import open_tensors
from minipaged.loading.gguf.model import GgufModel
from minipaged.loading.gguf.parts import Parts
from minipaged.loading.gguf.tensors import map_bytes
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.source import Source
from minipaged.text.tokenizer_files import VOCABULARY_FILES, find_tokenizer

CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
ROWS_OF_A_MATRIX = 16
NUMBERS_OF_A_TOKEN = 8


class ModelFiles:
    """The files that decide a model's answers. A hub model's are downloaded, if need be."""

    def __init__(self, model: Pretrained, tokenizer: str | None) -> None:
        """`tokenizer` is a name or a folder, if it is not the model's."""
        assert model.files
        self._model = model
        self._gguf = model.origin.parts if isinstance(model.origin, GgufModel) else None
        own = [self._gguf or model.origin, *([model.adapter.source] if model.adapter else [])]
        named = [find_tokenizer(tokenizer, False)] if tokenizer else []
        # A GGUF file has its config and its tokenizer in its header.
        self._headers = [each.metadata for each in own + named if isinstance(each, Parts)]
        sources = [each for each in own if isinstance(each, Source)]
        tokenizers = [each for each in named or own if isinstance(each, Source)]
        self._read_whole = _existing(sources, CONFIG_FILES)
        self._read_whole += _existing(tokenizers, TOKENIZER_FILES)
        for source in tokenizers:  # of several forms of the vocabulary, only the first is used
            self._read_whole += islice(filter(None, map(source.file, VOCABULARY_FILES)), 1)
        self._weights = model.files.paths()
        if model.adapter:
            self._read_whole.append(model.adapter.path)
        path = model.adapter.path if model.adapter else self._weights[0]
        source = self._gguf.source if self._gguf else sources[-1]
        # The hub's client keeps a commit's files in snapshots/COMMIT.
        subfolders = self._gguf.filenames[0].count("/") if self._gguf else 0
        self.commit = None if source.is_folder else path.parents[subfolders].name

    def fingerprint(self) -> str:
        """No folder's name and no date goes into it, so a copy has the same one."""
        parts = [f"{path.name} {_hash_file(path)}" for path in self._read_whole]
        if adapter := self._model.adapter:  # a copy may name its base by another path
            options = adapter.options | {"base_model_name_or_path": None}
            parts.append(json.dumps(options, sort_keys=True))
        for metadata in self._headers:  # and a split copy has the same one too
            pairs = [pair for pair in sorted(metadata.items()) if not pair[0].startswith("split.")]
            parts.append(json.dumps(pairs))
        vocab_size = self._model.config.vocab_size
        tensors = [f"{name} {_hash_tensor(tensor, vocab_size)}" for name, tensor in self._tensors()]
        return hashlib.sha256("\n".join(parts + sorted(tensors)).encode()).hexdigest()[:16]

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        if self._gguf:
            for name, tensor in self._gguf.tensors.items():
                data = map_bytes(self._weights[tensor.part], tensor)
                yield f"{name} {tensor.type}", torch.from_numpy(data)
        else:
            for path in self._weights:
                yield from ((name, read()) for name, read in open_tensors(path, True).items())

    def last_change(self) -> float:
        """When a file was last written. A model's first download is no change to it."""
        paths = [path for path in self._read_whole + self._weights if not _is_first_download(path)]
        return max((path.stat().st_mtime for path in paths), default=0)


def _is_first_download(path: Path) -> bool:
    snapshots = (folder for folder in path.parents if folder.match("models--*/snapshots"))
    return any(len(list(folder.iterdir())) == 1 for folder in snapshots)


def _existing(sources: list[Source], names: tuple[str, ...]) -> list[Path]:
    return [path for source in sources for name in names if (path := source.file(name))]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_tensor(tensor: Tensor, vocab_size: int) -> str:
    """The tensor is a view of its file, so only the pages of the sample are read."""
    sample = tensor
    if tensor.dim() >= 2:
        step = max(1, tensor.shape[-2] // ROWS_OF_A_MATRIX)
        sample = tensor[..., ::step, :]  # of each expert, if they are stacked
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode() + _bytes(sample))
    if tensor.dim() == 2 and len(tensor) == vocab_size:  # a few tokens may be trained alone
        digest.update(_bytes(tensor[:, :NUMBERS_OF_A_TOKEN]))
    return digest.hexdigest()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
