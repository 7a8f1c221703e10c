"""How one request samples and when it stops. docs/api.md describes each field."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minipaged import checks

# (token ids so far [1, length], scores [1, vocabulary]) -> scores, as in Transformers.
LogitsProcessor = Callable[[Any, Any], Any]

MOST_SAMPLES = 4096
MOST_BEAMS = 256


@checks.known_options("SamplingParams")
@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    seed: int | None = None

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logits_processors: Sequence[LogitsProcessor] | None = None

    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False

    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        """Check every field, and replace each collection with a copy in one standard form."""
        self.n = checks.integer("n", self.n, 1, MOST_SAMPLES)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed)

        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty)
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) <= 0:
                checks.reject(name, "above 0 (1 turns it off)", getattr(self, name))

        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.min_tokens > (self.max_tokens or math.inf):
            checks.reject("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 0)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            checks.flag(name, getattr(self, name))
        self._copy_collections()

    def _copy_collections(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else _as_list("stop", self.stop)
        if not all(isinstance(string, str) and string for string in self.stop):
            checks.reject("stop", "a non-empty string or a list of them", self.stop)
        self.stop_token_ids = [
            checks.integer("A token id in stop_token_ids", token_id, 0)
            for token_id in _as_list("stop_token_ids", self.stop_token_ids)
        ]
        self.logits_processors = _as_list("logits_processors", self.logits_processors)
        if not all(map(callable, self.logits_processors)):
            checks.reject("logits_processors", "a list of callables", self.logits_processors)
        if not isinstance(self.logit_bias, Mapping | None):
            checks.reject("logit_bias", "a dict from token ids to numbers", self.logit_bias)
        self.logit_bias = {
            checks.integer("A token id in logit_bias", token_id, 0): (
                bias if bias == -math.inf else checks.number("A bias in logit_bias", bias)
            )
            for token_id, bias in (self.logit_bias or {}).items()
        }


@checks.known_options("BeamSearchParams")
@dataclass(kw_only=True)
class BeamSearchParams:
    beam_width: int = 4
    max_tokens: int = 16
    length_penalty: float = 1.0
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        self.beam_width = checks.integer("beam_width", self.beam_width, 1, MOST_BEAMS)
        self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -10, 10)
        checks.flag("ignore_eos", self.ignore_eos)


def _as_list(name: str, items: Any) -> list[Any]:
    if not isinstance(items, list | tuple | set | frozenset | range | None):
        checks.reject(name, "a list", items)
    return list(items or ())
