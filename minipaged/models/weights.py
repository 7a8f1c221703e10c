"""From a checkpoint's named tensors to a back end's layers."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from minipaged_kernels import Array, Backend, Linear
from minipaged_kernels.matrices import Matrix, are_equal, stack


class NamedTensors(Protocol):
    """The part of a checkpoint that a definition reads."""

    def __contains__(self, name: str) -> bool: ...
    def take(self, name: str) -> Matrix: ...


@dataclass(frozen=True)
class Weights:
    """Every shape is checked against the config here, because the kernels check no bounds."""

    checkpoint: NamedTensors
    backend: Backend
    prefix: str = ""

    def under(self, prefix: str) -> "Weights":
        return replace(self, prefix=self.prefix + prefix)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def array(self, tensor: Tensor) -> Array:
        """A copy in the activations' dtype."""
        return self.backend.array(tensor.to(self.backend.device, self.backend.dtype, copy=True))

    def floats(self, tensor: Tensor) -> Array:
        """A copy in float32."""
        return self.backend.array(tensor.to(self.backend.device, torch.float32, copy=True))

    def vector(self, name: str, size: int) -> Array:
        return self.repeated_vectors({name: 1}, size)[0]

    def repeated_vectors(self, counts: dict[str, int], size: int) -> Array:
        """[sum of counts, size]: each named vector, that many times."""
        rows = [self.take(name, size).expand(count, size) for name, count in counts.items()]
        return self.array(torch.cat(rows))

    def layer_norm(self, name: str, size: int) -> tuple[Array, Array]:
        return self.vector(f"{name}.weight", size), self.vector(f"{name}.bias", size)

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        """One layer from the named matrices, stacked. `outputs` gives the height of each."""
        matrices = [self._matrix(name, size, inputs) for name, size in outputs.items()]
        biases = [self._bias(name, size) for name, size in outputs.items() if bias]
        return self.backend.linear(stack(matrices), torch.cat(biases) if bias else None)

    def conv1d(self, name: str, outputs: int, inputs: int) -> Linear:
        """GPT-2's linear layer, which is stored transposed."""
        weight = self._matrix(name, outputs, inputs, is_transposed=True)
        return self.backend.linear(weight, self._bias(name, outputs))

    def convolution(self, name: str, channels: int, taps: int, bias: bool) -> tuple[Array, Array]:
        """The weight and the bias that `causal_conv` takes."""
        weight = self.take(f"{name}.weight", channels, 1, taps)[:, 0].T
        biases = self._bias(name, channels) if bias else torch.zeros(channels)
        return self.floats(weight), self.floats(biases)

    def discard(self, names: list[str]) -> None:
        """Tensors that the model does not use, and that a checkpoint may have all the same."""
        for name in filter(self.__contains__, names):
            self.checkpoint.take(self.prefix + name)

    def embedding_and_head(self, name: str, config: Any) -> tuple[Linear, Linear]:
        names = [name, "lm_head"]
        if config.tie_word_embeddings:  # then either may be left out of the file
            names = [name for name in names if f"{name}.weight" in self.checkpoint] or names
        matrices = [self._matrix(name, config.vocab_size, config.hidden_size) for name in names]
        embedding = self.backend.linear(matrices[0])
        is_tied = len(matrices) == 1 or are_equal(*matrices)
        return embedding, embedding if is_tied else self.backend.linear(matrices[1])

    def _matrix(self, name: str, outputs: int, inputs: int, is_transposed: bool = False) -> Matrix:
        """[outputs, inputs], however it is stored."""
        if is_transposed:
            return self.take_matrix(f"{name}.weight", inputs, outputs).T
        return self.take_matrix(f"{name}.weight", outputs, inputs)

    def _bias(self, name: str, outputs: int) -> Tensor:
        return self.take(f"{name}.bias", outputs)

    def take(self, name: str, *shape: int) -> Tensor:
        return as_floats(self.take_matrix(name, *shape))

    def take_matrix(self, name: str, *shape: int) -> Matrix:
        """For a linear layer. A GGUF file's stays quantised, if the back end can multiply that."""
        name = self.prefix + name
        tensor = self.checkpoint.take(name)
        if tensor.shape != shape:
            raise ValueError(f"Tensor {name!r} is {tuple(tensor.shape)}; the config says {shape}.")
        refuse_if_quantised(name, tensor)  # biases too
        return tensor if self.backend.keeps_quantized else as_floats(tensor)


def as_floats(tensor: Matrix) -> Tensor:
    """A quantised matrix's exact values. Floats keep their dtype."""
    return tensor if isinstance(tensor, Tensor) else tensor.float()


def refuse_if_quantised(name: str, tensor: Matrix) -> None:
    """Plain integers, or 8-bit floats, would need scales that we know nothing of."""
    if isinstance(tensor, Tensor) and (not tensor.is_floating_point() or tensor.element_size() < 2):
        raise ValueError(f"Tensor {name!r} is {tensor.dtype}: quantisation is not supported.")
