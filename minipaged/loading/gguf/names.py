"""Which GGUF files a model's name means: a path, a folder, or `owner/repo:Q4_K_M`."""

import logging
import os
import re
from pathlib import Path

from minipaged.loading.gguf.header import MAGIC
from minipaged.loading.source import ADAPTER_CONFIG, Source
from minipaged.loading.weight_files import PICKLE, SAFETENSORS

logger = logging.getLogger("minipaged")

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# What is published beside a model: a vision tower, a quantiser's statistics, layers that guess.
COMPANION = re.compile(
    r"mmproj|imatrix(_\w+)?\.gguf$|(^|/)(mtp|dflash|dspark|eagle3)-[^/]*$", re.IGNORECASE
)
# With one of these, a folder is an ordinary model, whatever else it holds.
ORDINARY = ADAPTER_CONFIG, SAFETENSORS, PICKLE, f"{SAFETENSORS}.index.json", f"{PICKLE}.index.json"


def locate(
    model: str | os.PathLike[str], revision: str | None, trust_remote_code: bool
) -> tuple[Source, list[str]]:
    """The folder or repository, and the model's GGUF files in it. An ordinary model has none."""
    name, tag = split_tag(os.path.expanduser(model))
    path = Path(name)
    if not tag and _is_gguf_file(path):
        return Source(path.parent, None, trust_remote_code), all_parts(path.name)
    if not tag and path.suffix.lower() == ".gguf" and not path.is_dir():
        raise ValueError(f"There is no file {name!r}. On Hugging Face, write owner/repo:Q4_K_M.")
    source = Source(name, revision, trust_remote_code)
    if not tag and any(map(source.has, ORDINARY)):
        return source, []
    files = [each for each in source.gguf_files() if not COMPANION.search(each)]
    if source.is_folder and not tag:  # a folder of models is not itself one
        files = [each for each in files if "/" not in each]
    models = sorted({all_parts(each)[0] for each in files})
    return source, all_parts(_choose(source, models, tag)) if models or tag else []


def split_tag(name: str) -> tuple[str, str | None]:
    """A colon may also be part of a path, or follow a drive's letter."""
    before, _, tag = name.rpartition(":")
    is_tag = len(before) > 1 and tag and not tag.startswith(("/", "\\"))
    return (before, tag) if is_tag and not os.path.exists(name) else (name, None)


def all_parts(filename: str) -> list[str]:
    """Of a split model, given any one. Otherwise the file alone."""
    part = PART.search(filename)
    if not part or not 1 <= int(part[1]) <= int(part[2]):
        return [filename]
    before, after = filename[: part.start(1)], filename[part.end(1) :]
    return [f"{before}{number:05}{after}" for number in range(1, int(part[2]) + 1)]


def _is_gguf_file(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    if path.suffix.lower() == ".gguf" or not os.access(path, os.R_OK):
        return True  # reading it will tell what is wrong with it
    with path.open("rb") as file:  # Ollama names its files by their hashes
        return file.read(len(MAGIC)) == MAGIC


def _choose(source: Source, models: list[str], tag: str | None) -> str:
    matches = models
    if tag:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
        exact = [each for each in models if each == all_parts(tag)[0]]
        matches = exact or [each for each in models if word.search(each)]
    if len(matches) == 1:
        logger.info(f"Reading {matches[0]} of {source.name!r}.")
        return matches[0]
    if matches:
        example = f"{source.name}:{matches[0]}"
        raise ValueError(
            f"{source.name!r} has several GGUF models{f' with {tag}' if tag else ''}: "
            f"{', '.join(matches)}. Put the type or the file's name after a colon: {example!r}."
        )
    has = f" It has {', '.join(models)}." if models else ""
    hint = source.what_it_may_be() if source.is_offline else ""
    raise ValueError(f"{source.name!r} has no GGUF model with {tag} in its name.{has}{hint}")
