"""Reading the weights: from a model's description to a model on a back end."""

import logging
import re
from collections.abc import Callable

import torch

from minipaged.checks import summarise
from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.config_check import refusal
from minipaged.loading.conversion import to_transformers
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.source import Source
from minipaged.models.base import Model
from minipaged.models.weights import Weights
from minipaged_kernels import Backend

logger = logging.getLogger("minipaged")

# Older checkpoints store these, though they follow from the config.
SAVED_BUFFER = re.compile(r"(rotary_emb\.inv_freq|\.attn\.(masked_)?bias)$")
MOST_NAMED = 12


def load_model(
    pretrained: Pretrained,
    backend: Backend,
    make_weights: Callable[[Checkpoint, Backend], Weights] = Weights,
) -> Model:
    """A definition of our own takes its tensors from what `make_weights` returns."""
    if pretrained.definition is None:
        return _load_through_bridge(pretrained, backend)
    checkpoint = pretrained.checkpoint()
    model = pretrained.definition.model(pretrained.config, make_weights(checkpoint, backend))
    _warn_of_unused(pretrained, checkpoint, unread=list(checkpoint))
    return model


def _load_through_bridge(pretrained: Pretrained, backend: Backend) -> Model:
    from minipaged.models.bridge.model import TransformersModel  # late: see `choose_device`
    from minipaged.models.bridge.probe import probe

    original = pretrained.origin
    if isinstance(original, Source) or pretrained.is_multimodal:
        checkpoint = pretrained.checkpoint()
        original, unread = to_transformers(checkpoint, pretrained.config)
        _warn_of_unused(pretrained, checkpoint, unread)
    try:
        model = TransformersModel(original, backend)
        probe(model)
    except torch.OutOfMemoryError:
        raise  # not the model's fault
    except Exception as error:
        raise ValueError(f"{refusal(pretrained.config)}: {summarise(error)}") from error
    return model


def _warn_of_unused(pretrained: Pretrained, checkpoint: Checkpoint, unread: list[str]) -> None:
    unread = [name for name in unread if not SAVED_BUFFER.search(name)]
    _warn_of_tensors("The model's config has no place for these tensors", unread)
    _warn_of_tensors("The checkpoint's index does not list these tensors", checkpoint.outside_index)
    if file := checkpoint.left_over:
        logger.warning(f"{pretrained.origin.name!r} holds two checkpoints. Its {file} is not used.")


def _warn_of_tensors(cause: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        logger.warning(f"{cause}, so they are not used: {names[:MOST_NAMED]}{more}.")
