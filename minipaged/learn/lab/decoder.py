"""The one model that all lessons share, with its attention left open for them to fill in."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minipaged.loading.loader import load_model
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.source import Source
from minipaged.models.base import Model, ModelShape
from minipaged.models.gpt2 import GPT2
from minipaged.models.llama import Llama
from minipaged.models.rope import context_limit
from minipaged.text.tokenizer import encode
from minipaged.text.tokenizer_files import load_tokenizer
from minipaged_kernels import Batch
from minipaged_kernels.reference import ReferenceBackend, rotate


@dataclass
class Job:
    prompt: list[int]
    max_new_tokens: int
    arrival: int = 0  # the forward pass before which it arrives


class Layer(NamedTuple):
    number: int
    scale: float  # of the scores, usually head_size ** -0.5


# (layer, q [tokens, heads, head_size], k and v [tokens, kv_heads, head_size]) -> shaped like q
Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]


class Decoder:
    """A float32 model on the CPU. `hf` is the Transformers model itself."""

    def __init__(self, hf: Any, tokenizer: Any) -> None:
        self.hf = hf.requires_grad_(False)
        self.tokenizer = tokenizer
        self._pretrained = Pretrained.open(hf, None, trust_remote_code=False, model_impl="native")
        definition = self._pretrained.definition
        if not definition or definition.model not in (GPT2, Llama):
            raise ValueError(
                f"The lessons need GPT-2's or Llama's shape, not {hf.config.model_type!r}."
            )
        self.shape = ModelShape.from_config(hf.config)
        self.context, _ = context_limit(hf.config)
        self.end_tokens = self._pretrained.end_token_ids
        self.kv_bytes_per_token = self.shape.kv_bytes_per_token(torch.float32)
        is_renamed = "cache" in inspect.signature(hf.forward).parameters
        self.cache_argument = "cache" if is_renamed else "past_key_values"
        self.references: dict[tuple[int, ...], Any] = {}  # Hugging Face's answers, once asked for

    def jobs(
        self, texts: list[str], max_new_tokens: int | list[int], arrivals: Iterable[int] = ()
    ) -> list[Job]:
        limits = (
            [max_new_tokens] * len(texts) if isinstance(max_new_tokens, int) else max_new_tokens
        )
        times = itertools.chain(arrivals, itertools.repeat(0))
        pairs = zip(texts, limits, strict=True)
        return [Job(encode(self.tokenizer, text), limit, next(times)) for text, limit in pairs]

    def forward(
        self, token_ids: list[int], positions: Tensor, attend: Attend, rows: list[int]
    ) -> Tensor:
        """Run the model with `attend` as each layer's attention. Logits [rows, vocabulary]."""
        batch = Batch(torch.tensor(token_ids), positions, None, None, None, None)
        hooks: list[Any] = [partial(_call, attend, n) for n in range(self.shape.layers)]
        return self._model.head(self._model.forward(batch, hooks)[rows])

    def using(self, decoder: Any) -> "Decoder":
        """A copy whose `forward` is that of `decoder`, such as lesson 0's for `hf`."""
        other = copy.copy(self)
        other.forward = decoder.forward  # type: ignore[method-assign]
        return other

    @cached_property
    def _model(self) -> Model:
        return load_model(self._pretrained, _OpenAttention(self.shape))


def _call(attend: Attend, number: int, scale: float, *qkv: Tensor) -> Tensor:
    return attend(Layer(number, scale), *qkv)


class _OpenAttention(ReferenceBackend):
    """Stores nothing. Where the model would hand over a layer's cache, it hands over a hook."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.shape = shape

    def write_cache(self, qkv: Tensor, cache: Any, batch: Batch, rotation: Any = None) -> Any:
        sizes = [self.shape.heads, self.shape.kv_heads, self.shape.kv_heads]
        q, k, v = qkv.view(len(qkv), -1, self.shape.head_size).split(sizes, dim=1)
        return (q, k, v) if rotation is None else (rotate(q, rotation), rotate(k, rotation), v)

    def attention(
        self, queries: Any, cache: Any, batch: Batch, scale: float, window: int | None = None
    ) -> Tensor:
        return cache(scale, *queries).flatten(1)


def load(name: str) -> Decoder:
    import transformers

    from minipaged.parity import load_reference

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return Decoder(load_reference(name), load_tokenizer(Source(name, None, False)))
