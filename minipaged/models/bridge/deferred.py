"""A tensor that has not been read yet, so that Transformers can arrange a checkpoint for free.

Its loader renames, splits and stacks tensors as each family needs. Given these, it only builds
recipes, which we then follow one at a time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from minipaged_kernels.matrices import concatenate

aten = torch.ops.aten
CPU = torch.device("cpu")
# Casts are left out too: the numbers stay as they are stored, whatever dtype is asked for.
SAME_NUMBERS = {aten.alias, aten.clone, aten.detach, aten.to, aten._to_copy}


class Recipe(NamedTuple):
    function: Callable[..., Tensor]
    args: tuple[Any, ...] = ()  # none if the function reads from the checkpoint


class Deferred(Tensor):
    like: Tensor  # its shape and dtype, on the meta device
    recipe: Recipe

    def __new__(cls, like: Tensor, recipe: Recipe) -> "Deferred":
        self = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=CPU)
        self.like, self.recipe = like, recipe
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.overloadpacket in SAME_NUMBERS:
            return cls(args[0].like, args[0].recipe)
        function = partial(op, **kwargs) if kwargs else op
        if op is aten.equal.default:  # of weights that may be tied
            return function(*map(read, args))
        if op._schema.is_mutable:
            raise NotImplementedError(f"it changes a tensor in place, with {op}")
        like = function(*tree_map_only(cls, lambda each: each.like, args))
        if isinstance(like, Tensor):
            return cls(like, Recipe(function, args))
        return [cls(each, Recipe(partial(_nth, n, function), args)) for n, each in enumerate(like)]


def read(tensor: Tensor) -> Tensor:
    """The numbers of any tensor. They may be a view of a file or a model: copy them."""
    if not isinstance(tensor, Deferred):
        return tensor.detach()
    function, args = tensor.recipe
    return function(*tree_map_only(Deferred, read, args))


def read_each(tensor: Tensor) -> Iterator[Tensor]:
    """As `iter(read(tensor))`, but a layer's experts are never all in memory."""
    match tensor.recipe if isinstance(tensor, Deferred) else None:
        case (reader, ()):  # read anew, since a mapped file keeps the pages that were touched
            parts = (reader()[index] for index in range(len(tensor)))
        case (aten.stack.default, (inputs,) | (inputs, 0)):
            parts = (read(each) for each in inputs)
        case (aten.cat.default, (inputs, 1)):  # with `torch.cat`, the heap would fragment
            parts = (concatenate(list(row)) for row in zip(*map(read_each, inputs), strict=True))
        case _:
            parts = (each for each in read(tensor))
    return (part.to(tensor.dtype) for part in parts)  # an adapter may have widened only some


def _nth(index: int, function: Callable[..., Any], *args: Any) -> Tensor:
    return function(*args)[index]
