"""Reading the weights: from a model's description to a model on a back end."""

from collections.abc import Callable

import torch

from minipaged.checks import summarise
from minipaged.loading.checkpoint import Checkpoint
from minipaged.loading.config_check import refusal
from minipaged.loading.conversion import to_deferred
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.unread import check_unread
from minipaged.models.base import Model
from minipaged.models.bridge.model import Original, TransformersModel
from minipaged.models.bridge.probe import probe
from minipaged.models.weights import Weights
from minipaged_kernels import Backend


def load_model(
    pretrained: Pretrained,
    backend: Backend,
    make_weights: Callable[[Checkpoint, Backend], Weights] = Weights,
) -> Model:
    """A definition of our own takes its tensors from what `make_weights` returns."""
    if pretrained.definition is None:
        return _load_through_bridge(pretrained, backend)
    checkpoint = pretrained.checkpoint()
    names = list(checkpoint)
    model = pretrained.definition.model(pretrained.config, make_weights(checkpoint, backend))
    unread = [checkpoint.full_names.get(name, name) for name in checkpoint]
    check_unread(unread, names, pretrained.config)
    return model


def _load_through_bridge(pretrained: Pretrained, backend: Backend) -> Model:
    if pretrained.files or pretrained.is_multimodal:
        checkpoint = pretrained.checkpoint()
        names = list(checkpoint)
        original, unread = to_deferred(checkpoint, pretrained.config)
        check_unread(unread, names, pretrained.config)
    else:
        original = Original.of(pretrained.origin)
    try:
        model = TransformersModel(original, backend)
        probe(model)
    except torch.OutOfMemoryError:
        raise  # not the model's fault
    except Exception as error:
        raise ValueError(f"{refusal(pretrained.config)}: {summarise(error)}") from error
    return model
