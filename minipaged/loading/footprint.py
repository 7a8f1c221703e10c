"""How much memory a model's weights will take, before any of them is read."""

import torch

from minipaged.loading.lora.merge import BASE_LAYER, EMBEDDING, HEAD, AdapterTensors
from minipaged.loading.pretrained import Pretrained
from minipaged.models.bridge.layers import Role, role_of
from minipaged.models.bridge.support import count_parameters, empty_model
from minipaged_kernels.machine import available_memory
from minipaged_kernels.quantization import BYTES_PER_WEIGHT

REPACKED = 1.03  # a quantised matrix in a back end's layout, against the same in its file


def loaded_bytes(
    pretrained: Pretrained,
    parameters: float,
    dtype: torch.dtype,
    widens: bool,
    quantized: bool,
    keeps_quantized: bool = False,
) -> float:
    """A GGUF file's quantised matrices stay about their size, or else become floats of `dtype`."""
    weights, stored_bytes = pretrained.quantized
    expanded = weights * (BYTES_PER_WEIGHT if quantized else dtype.itemsize)
    floats = _float_bytes(pretrained, max(0, parameters - weights), dtype, widens, quantized)
    return floats + (stored_bytes * REPACKED if keeps_quantized else expanded)


def _float_bytes(
    pretrained: Pretrained, parameters: float, dtype: torch.dtype, widens: bool, quantized: bool
) -> float:
    """Unless the back end `widens` them, or an adapter is merged, 16 bits stay 16 bits."""
    as_stored = dtype.itemsize if widens else min(dtype.itemsize, pretrained.stored_dtype.itemsize)
    each, merged = (BYTES_PER_WEIGHT,) * 2 if quantized else (as_stored, dtype.itemsize)
    if pretrained.definition:  # it stacks matrices, so a merged one widens its neighbours
        return parameters * (merged if pretrained.adapter else each)
    added, changed = _adapted_parameters(pretrained)
    size = (parameters + added) * each + changed * (merged - each)
    if widens and not quantized:
        return size
    # On Transformers' code, not everything is a matrix of the back end's.
    activations = dtype.itemsize if widens else torch.float32.itemsize
    unpacked = dtype.itemsize if widens else pretrained.stored_dtype.itemsize
    sizes = {Role.PLAIN: activations, Role.ROUTER: unpacked, Role.OTHER_EXPERTS: unpacked}
    model = empty_model(pretrained.config)
    for name, parameter in model.named_parameters():
        size += parameter.numel() * (sizes.get(role_of(model, name), each) - each)
    return size


def _adapted_parameters(pretrained: Pretrained) -> tuple[int, int]:
    """How many an adapter adds, by untying the head, and how many it changes."""
    if not pretrained.adapter:
        return 0, 0
    tensors, config = AdapterTensors.open(pretrained.adapter), pretrained.config
    changed = sum(read().numel() for read in tensors.replacements.values())
    for parts in tensors.parts.values():
        shapes = {name[-1]: read().shape for name, read in parts.items()}
        if "A" in shapes and "B" in shapes:  # if not, merging refuses it
            changed += shapes["B"][0] * shapes["A"][-1]
    names = (name.replace(BASE_LAYER, ".") for name in tensors.names)
    unties = any(EMBEDDING.fullmatch(name) or name.endswith(HEAD) for name in names)
    is_untied = unties and config.tie_word_embeddings
    return config.vocab_size * config.hidden_size if is_untied else 0, changed


def require_memory(
    purpose: str,
    pretrained: Pretrained,
    dtype: torch.dtype,
    widens: bool = True,
    quantized: bool = False,
    ranks: int = 1,
    keeps_quantized: bool = False,
) -> None:
    """Fail now, rather than be killed half-way. The model is divided among `ranks`."""
    formats = dtype, widens, quantized, keeps_quantized
    weights, stored_bytes = pretrained.quantized
    floats = (pretrained.stored_bytes() - stored_bytes) / pretrained.stored_dtype.itemsize
    size = loaded_bytes(pretrained, weights + floats, *formats) / ranks
    if size <= (available := available_memory()):
        return
    # The files may hold a vision tower too, or wider numbers than the config says. Counting is
    # exact, but it imports Transformers' model code.
    size = loaded_bytes(pretrained, count_parameters(pretrained.config), *formats) / ranks
    if size > available:
        raise ValueError(
            f"{purpose} needs {size / 1e9:.1f} GB, but only {available / 1e9:.1f} GB of memory "
            "is available. Choose a smaller model."
        )
