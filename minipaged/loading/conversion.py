"""A Transformers model from a `Checkpoint`, for the families that have no definition here."""

import copy
from typing import Any

import torch
from torch import Tensor

from minipaged.checks import explain_failure
from minipaged.loading.checkpoint import Checkpoint, refuse_missing
from minipaged.models.bridge.deferred import Deferred, Recipe
from minipaged.models.bridge.model import Original


def model_class(config: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as TEXT
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as MULTIMODAL

    classes = TEXT if type(config) in TEXT else MULTIMODAL
    return classes[type(config)]


def to_transformers(
    checkpoint: Checkpoint, config: Any, dtype: torch.dtype | None = None
) -> tuple[Any, list[str]]:
    """The model, and the names of the tensors that it had no use for. Takes every tensor."""
    full_names = checkpoint.full_names
    tensors = {full_names.get(name, name): checkpoint.take_floats(name) for name in checkpoint}
    if dtype is None:  # as stored, which need not be what the config says
        stored = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
        dtype = stored.pop() if len(stored) == 1 else torch.float32
    return _load(tensors, config, dtype)


@torch.inference_mode(False)  # in which a parameter cannot be made of a `Deferred`
def to_deferred(checkpoint: Checkpoint, config: Any) -> tuple[Original, list[str]]:
    """As `to_transformers`, with the same checks, but no tensor is kept in memory."""
    tensors: dict[str, Tensor] = {}
    for name in checkpoint:
        like, reader = checkpoint.take_unread(name)
        tensors[checkpoint.full_names.get(name, name)] = Deferred(like, Recipe(reader))
    # The dtype is only that of the random numbers which stand in for what we then refuse.
    model, unread = _load(tensors, config, torch.bfloat16)
    return Original.of(model), unread


def _stack_experts(tensors: dict[str, Tensor], count: int) -> None:
    """A GGUF file's come one by one. For other families, Transformers stacks them itself."""
    for first in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        layer = first.removesuffix("0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{layer}{n}.{name}_proj.weight") for n in range(count)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{layer}gate_up_proj": torch.cat([gate, up], 1), f"{layer}down_proj": down}


def _load(tensors: dict[str, Tensor], config: Any, dtype: torch.dtype) -> tuple[Any, list[str]]:
    with explain_failure("Transformers cannot load the checkpoint"):
        if config.model_type == "gemma4_text":
            _stack_experts(tensors, config.num_experts)
        model, report = model_class(config).from_pretrained(
            None,
            config=copy.deepcopy(config),
            state_dict=tensors,
            dtype=dtype,
            ignore_mismatched_sizes=True,  # so that we can name them
            output_loading_info=True,
        )
    # Transformers would go on with random numbers.
    if report["missing_keys"]:
        refuse_missing(min(report["missing_keys"]))
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise ValueError(f"Tensor {name!r} is {tuple(found)}; the config says {tuple(wanted)}.")
    return model, sorted(report["unexpected_keys"])
