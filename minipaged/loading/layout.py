"""Which weights, and which adapter, are meant by a folder or a repository."""

from pathlib import Path
from typing import NamedTuple

from minipaged.checks import explain_failure
from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.lora.adapter import Adapter, find_adapter_weights
from minipaged.loading.lora.merge import is_merged_into
from minipaged.loading.source import ADAPTER_CONFIG, Source
from minipaged.loading.weight_files import find_weight_files, look_for_weight_files

# What a trainer changes in its copy of the base's config, to no effect on an answer.
TRAINING_KEYS = {"_name_or_path", "transformers_version", "use_cache", "pad_token_id", "vocab_size"}
TRAINING_KEYS |= {"dtype", "torch_dtype", "quantization_config"}


class Layout(NamedTuple):
    base: Source
    adapter: Adapter | None = None
    warning: str | None = None


def find_layout(source: Source) -> Layout:
    name = source.name
    if not source.file(ADAPTER_CONFIG):
        if source.is_folder and any(Path(name).glob("adapter_model.*")):
            raise ValueError(f"{name!r} has an adapter's weights, but no {ADAPTER_CONFIG}.")
        return Layout(source)
    has_weights = source.file("config.json") and look_for_weight_files(source)
    if has_weights and not find_adapter_weights(source):
        return Layout(source, None, f"{name!r} has {ADAPTER_CONFIG}, but no adapter to apply.")
    adapter = Adapter(source)
    return _beside_weights(adapter) if has_weights else _alone(adapter)


def read_vocab_size(model: str) -> int | None:
    """Of any model, even one that we could not run."""
    settings = find_layout(Source(model, None, False)).base.json("config.json")
    return (settings.get("text_config") or settings).get("vocab_size")


def base_refusal(adapter: Adapter) -> str:
    where = f"base_model_name_or_path in the {ADAPTER_CONFIG} of {adapter.source.name!r}"
    return f"Cannot use the adapter's base model. To choose another, edit {where}"


def _alone(adapter: Adapter) -> Layout:
    with explain_failure(base_refusal(adapter)):
        base = adapter.open_base()
        theirs = base.json("config.json")
    own = adapter.source.json("config.json") if adapter.source.file("config.json") else {}
    changed = sorted(key for key in own.keys() - TRAINING_KEYS if own[key] != theirs.get(key))
    warning = f"The base's config.json is used, and not the adapter's, which differs in {changed}."
    return Layout(base, adapter, warning if changed else None)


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
    if is_merged:
        return Layout(source, None, "These weights already hold the adapter that is beside them.")
    doubt = (
        "The adapter is applied to the weights beside it. If it has already been merged into them, "
        f"that is wrong: remove the adapter's files from {source.name!r}."
    )
    return Layout(source, adapter, doubt if is_merged is None else None)
