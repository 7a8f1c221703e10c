"""Which weights, and which adapter, are meant by a folder or a repository."""

from pathlib import Path
from typing import NamedTuple

from minipaged.checks import explain_failure
from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.gguf.names import locate
from minipaged.loading.gguf.parts import Parts
from minipaged.loading.lora.adapter import Adapter
from minipaged.loading.lora.merge import is_merged_into
from minipaged.loading.source import ADAPTER_CONFIG, Source
from minipaged.loading.weight_files import find_weight_files, look_for_weight_files


class Layout(NamedTuple):
    base: Source
    adapter: Adapter | None = None
    holds_its_adapter: bool = False  # the weights were merged with the adapter beside them


def find_layout(source: Source) -> Layout:
    name = source.name
    if not source.file(ADAPTER_CONFIG):
        if source.is_folder and any(Path(name).glob("adapter_model.*")):
            raise ValueError(f"{name!r} has an adapter's weights, but no {ADAPTER_CONFIG}.")
        return Layout(source)
    adapter = Adapter(source)
    if source.file("config.json") and look_for_weight_files(source):
        return _beside_weights(adapter)
    with explain_failure(base_refusal(adapter)):
        return Layout(adapter.open_base(), adapter)


def read_vocab_size(model: str) -> int | None:
    """Of any model, even one that we could not run."""
    source, gguf_files = locate(model, None, False)
    if gguf_files:
        embedding = Parts(source, gguf_files).tensors.get("token_embd.weight")
        return embedding.shape[0] if embedding else None
    settings = find_layout(source).base.json("config.json")
    return (settings.get("text_config") or settings).get("vocab_size")


def base_refusal(adapter: Adapter) -> str:
    where = f"base_model_name_or_path in the {ADAPTER_CONFIG} of {adapter.source.name!r}"
    return f"Cannot use the adapter's base model. To choose another, edit {where}"


def _beside_weights(adapter: Adapter) -> Layout:
    """Some trainers save the merged model beside its adapter. Only the original can tell us."""
    source = adapter.source
    named = Path(str(adapter.options.get("base_model_name_or_path")))
    if named.resolve() == Path(source.name).resolve():
        return Layout(source, adapter)
    try:
        original = adapter.open_base()
        original.is_offline = True  # this is not worth a download
        ours, theirs = (Checkpoint.from_files(find_weight_files(s)) for s in (source, original))
        model_type = source.json("config.json").get("model_type")
        is_merged = is_merged_into(adapter, ours, theirs, model_type)
    except ValueError:
        is_merged = None
    if is_merged is None:
        raise ValueError(
            f"{source.name!r} holds both weights and an adapter, and only the original base could "
            f"tell whether they are merged, but {str(named)!r} is not on this machine or fits "
            "neither case. If they are, move the adapter_* files out of the folder. If they are "
            f"not, set base_model_name_or_path in {ADAPTER_CONFIG} to the folder's own path."
            + source.how_to_edit()
        )
    return Layout(source, None, True) if is_merged else Layout(source, adapter)
