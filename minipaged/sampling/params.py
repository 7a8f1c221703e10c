"""How one request samples and when it stops. docs/api.md describes each field."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minipaged import checks
from minipaged.checks import option
from minipaged.sampling.structured import StructuredOutputsParams

# (token ids so far [1, length], scores [1, vocabulary]) -> scores, as in Transformers.
LogitsProcessor = Callable[[Any, Any], Any]

MOST_SAMPLES = 4096
MOST_BEAMS = 256
# The settings that need sampling, with the values that clients send as their defaults.
NEUTRAL = {"n": (1,), "top_p": (1,), "top_k": (0, -1), "min_p": (0,), "seed": ()}


@checks.known_options("SamplingParams")
@dataclass(kw_only=True)
class SamplingParams:
    n: int = option(1, "Answers for each prompt.", low=1, high=MOST_SAMPLES)
    seed: int | None = option(None, "Makes sampling repeatable.")

    temperature: float = option(1.0, "0 is greedy.", low=0)
    top_k: int = option(0, "Keep the k most likely tokens.", low=-1)
    top_p: float = option(1.0, "Keep the most likely tokens that add up to p.", low=0, high=1)
    min_p: float = option(0.0, "Drop tokens below this share of the best.", low=0, high=1)

    repetition_penalty: float = option(1.0, "Above 1 makes tokens already seen less likely.")
    presence_penalty: float = option(0.0, low=-2, high=2)
    frequency_penalty: float = option(0.0, low=-2, high=2)
    logit_bias: Mapping[int, float] | None = None
    logits_processors: Sequence[LogitsProcessor] | None = None

    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None

    max_tokens: int | None = option(16, low=1)
    min_tokens: int = option(0, low=0)
    stop: Sequence[str] | str | None = option(None, "End at this text. May be repeated.")
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = option(False)

    include_stop_str_in_output: bool = option(False)
    skip_special_tokens: bool = option(True)
    logprobs: int | None = option(None, low=0)
    prompt_logprobs: int | None = option(None, low=0)

    def __post_init__(self) -> None:
        """Check every field, and replace each collection with a copy in one standard form."""
        checks.check_options(self)
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) <= 0:
                checks.reject(name, "above 0 (1 turns it off)", getattr(self, name))
        if self.min_tokens > (self.max_tokens or math.inf):
            checks.reject("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        self._copy_collections()
        self._copy_constraints()

    @property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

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

    def _copy_constraints(self) -> None:
        if isinstance(self.structured_outputs, Mapping):  # as it comes from JSON
            self.structured_outputs = StructuredOutputsParams(**self.structured_outputs)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            checks.reject(
                "structured_outputs", "a StructuredOutputsParams", self.structured_outputs
            )
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _as_list("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                checks.reject("allowed_token_ids", "None, or at least one token id", [])
        self.bad_words = _as_list("bad_words", self.bad_words)
        if not all(isinstance(word, str) and word.strip() for word in self.bad_words):
            checks.reject("bad_words", "a list of strings that are not blank", self.bad_words)


@checks.known_options("BeamSearchParams")
@dataclass(kw_only=True)
class BeamSearchParams:
    beam_width: int = option(4, low=1, high=MOST_BEAMS)
    max_tokens: int = option(16, low=1)
    length_penalty: float = option(1.0, low=-10, high=10)
    ignore_eos: bool = option(False)

    def __post_init__(self) -> None:
        checks.check_options(self)


def with_implied_settings(defaults: SamplingParams, settings: dict[str, Any]) -> dict[str, Any]:
    """For flags, files and HTTP, whose settings are laid over the model's defaults."""
    implied: dict[str, Any] = {}
    asks_for_samples = any(
        settings.get(name) not in (None, *neutral) for name, neutral in NEUTRAL.items()
    )
    if defaults.temperature == 0 and asks_for_samples:
        implied["temperature"] = 1.0
    limit = settings.get("max_tokens")
    if isinstance(limit, int) and 0 < limit < defaults.min_tokens:
        implied["min_tokens"] = limit
    return implied | settings


def _as_list(name: str, items: Any) -> list[Any]:
    if not isinstance(items, list | tuple | set | frozenset | range | None):
        checks.reject(name, "a list", items)
    return list(items or ())
