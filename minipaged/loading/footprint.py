"""How much memory a model's weights will take, before any of them is read."""

import torch

from minipaged.loading.pretrained import Pretrained
from minipaged.models.bridge.support import count_parameters
from minipaged_kernels.machine import available_memory
from minipaged_kernels.quantization import BYTES_PER_WEIGHT


def loaded_bytes(
    pretrained: Pretrained, parameters: float, dtype: torch.dtype, widens: bool, quantized: bool
) -> float:
    """Unless the back end `widens` them, or an adapter is merged, 16 bits stay 16 bits."""
    if quantized:
        each = BYTES_PER_WEIGHT
    elif widens or pretrained.adapter:
        each = dtype.itemsize
    else:
        each = min(dtype.itemsize, pretrained.stored_dtype.itemsize)
    if pretrained.definition or (widens and not quantized):
        return parameters * each
    # Transformers' code keeps all but its linear layers in the activations' dtype.
    others = count_parameters(pretrained.config, outside_linears=True)
    activations = dtype if widens else torch.float32
    return (parameters - others) * each + others * activations.itemsize


def require_memory(
    purpose: str,
    pretrained: Pretrained,
    dtype: torch.dtype,
    widens: bool = True,
    quantized: bool = False,
    ranks: int = 1,
) -> None:
    """Fail now, rather than be killed half-way. The model is divided among `ranks`."""
    parameters = pretrained.stored_bytes() / pretrained.stored_dtype.itemsize / ranks
    size = loaded_bytes(pretrained, parameters, dtype, widens, quantized)
    if size <= (available := available_memory()):
        return
    # The files may hold a vision tower too, or wider numbers than the config says. Counting is
    # exact, but it imports Transformers' model code.
    parameters = count_parameters(pretrained.config) / ranks
    if (size := loaded_bytes(pretrained, parameters, dtype, widens, quantized)) > available:
        raise ValueError(
            f"{purpose} needs {size / 1e9:.1f} GB, but only {available / 1e9:.1f} GB of memory "
            "is available. Choose a smaller model."
        )
