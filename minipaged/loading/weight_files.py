"""Which files hold a model's weights."""

from pathlib import Path
from typing import NamedTuple

from minipaged.checks import explain_failure
from minipaged.loading.source import Source

FILENAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


class WeightFiles(NamedTuple):
    paths: list[Path]
    shard_of: dict[str, Path] | None = None  # for each tensor, if there is an index
    left_over: str | None = None  # a file beside them, from another save


def find_weight_files(source: Source) -> WeightFiles:
    if files := look_for_weight_files(source):
        return files
    raise ValueError(
        f"Found neither {' nor '.join(FILENAMES)} for {source.name!r}.{source.what_it_may_be()}"
    )


def look_for_weight_files(source: Source) -> WeightFiles | None:
    """An index decides, unless a shard is gone and there is a whole file."""
    for filename in FILENAMES:
        if not source.file(index := f"{filename}.index.json"):
            if whole := source.file(filename):
                return WeightFiles([whole])
            continue
        with explain_failure(f"Cannot read the weight_map of {index}"):
            names = {tensor: str(name) for tensor, name in source.json(index)["weight_map"].items()}
        shards = {name: _shard(source, name) for name in sorted(set(names.values()))}
        found = {name: path for name, path in shards.items() if path}
        missing = shards.keys() - found.keys()
        if missing and (whole := source.file(filename)):
            return WeightFiles([whole], left_over=index)
        if missing:
            raise ValueError(f"{source.name!r} lacks {min(missing)}, which its index lists.")
        has_both = source.is_folder and filename not in found and source.file(filename)
        by_tensor = {tensor: found[name] for tensor, name in names.items()}
        return WeightFiles(list(found.values()), by_tensor, filename if has_both else None)
    return None


def _shard(source: Source, name: str) -> Path | None:
    return source.file(name) if Path(name).name == name else None  # never outside the folder
