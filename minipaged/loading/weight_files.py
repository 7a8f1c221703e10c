"""Which files hold a model's weights. Where two saves are mixed, neither is guessed at."""

from pathlib import Path
from typing import NamedTuple, NoReturn

from minipaged.checks import explain_failure
from minipaged.loading.source import Source

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"  # in order of preference


class WeightFiles(NamedTuple):
    paths: list[Path]
    pickles: list[Path]  # beside safetensors in a folder, where they must hold the same weights


def find_weight_files(source: Source) -> WeightFiles:
    if files := look_for_weight_files(source):
        return files
    raise ValueError(
        f"Found neither {SAFETENSORS} nor {PICKLE} for {source.name!r}.{source.what_it_may_be()}"
    )


def look_for_weight_files(source: Source) -> WeightFiles | None:
    if paths := _files_of_format(source, SAFETENSORS):
        return WeightFiles(paths, _in_folder(source, "pytorch_model*.bin"))
    if paths := _files_of_format(source, PICKLE):
        return WeightFiles(paths, [])
    return None


def refuse_two_saves(source: Source, one: str, other: str) -> NoReturn:
    raise ValueError(
        f"{source.name!r} holds two checkpoints: {one}, and {other}. Move the one that you do not "
        f"mean out of the folder.{source.how_to_edit()}"
    )


def _files_of_format(source: Source, whole: str) -> list[Path]:
    """The whole file, or the shards that its index lists."""
    index = f"{whole}.index.json"
    names = [whole] if source.has(whole) else []
    if source.has(index):
        shards = _listed_shards(source, index)
        # Saving a whole file over shards deletes them, but may leave their index.
        if names and shards != names and any(map(source.has, shards)):
            refuse_two_saves(source, whole, f"{index} with its shards")
        names = names or shards
    for path in _in_folder(source, whole.replace(".", "-*-of-*.")):
        if names and path.name not in names:
            refuse_two_saves(source, names[0], path.name)
    paths = []
    for name in names:
        if not (file := source.file(name)):
            hint = source.what_it_may_be()
            raise ValueError(f"{source.name!r} lacks {name}, which its index lists.{hint}")
        paths.append(file)
    return paths


def _listed_shards(source: Source, index: str) -> list[str]:
    with explain_failure(f"Cannot read the weight_map of {index}"):
        names = sorted({str(name) for name in source.json(index)["weight_map"].values()})
    for name in names:
        if Path(name).name != name:
            raise ValueError(f"The index of {source.name!r} lists {name}, outside its folder.")
    return names


def _in_folder(source: Source, pattern: str) -> list[Path]:
    return sorted(Path(source.name).glob(pattern)) if source.is_folder else []
