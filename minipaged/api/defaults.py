"""The `SamplingParams` of a caller who gives none: what the generation config asks for."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minipaged import checks
from minipaged.checks import summarise
from minipaged.loading.generation_config import (
    PROCESSED,
    SAMPLING,
    how_to_turn_off,
    is_on,
    refuse_unsupported,
)
from minipaged.loading.pretrained import Pretrained
from minipaged.sampling.params import LogitsProcessor, SamplingParams

# Transformers' names, and ours.
FIELDS = {
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}


@dataclass(frozen=True)
class DefaultProcessor:
    """One of Transformers' logits processors, which the caller did not ask for."""

    processor: LogitsProcessor
    ignores_history: bool  # then the request may speculate

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """It gives way where it would ban every token that the caller's constraint allows."""
        processed = self.processor(input_ids, scores.clone())
        return torch.where(processed.isneginf().all(), scores, processed)


def default_params(pretrained: Pretrained, device: torch.device) -> SamplingParams:
    config, end_token_ids = pretrained.generation_config, sorted(pretrained.end_token_ids)
    refuse_unsupported(config)
    fields = FIELDS | {name: name for name in SAMPLING if config.do_sample}
    settings: dict[str, Any] = {"top_k": 50} if config.do_sample else {"temperature": 0.0}
    settings["logits_processors"] = processors = []
    for name in [*fields, *PROCESSED]:
        value = getattr(config, name, None)
        try:
            if name in fields and value is not None:
                settings[fields[name]] = value
                if name == "min_new_tokens":
                    least = checks.integer(name, value, 0)
                    settings.setdefault("max_tokens", max(least, SamplingParams.max_tokens or 0))
                SamplingParams(**settings)
            elif name in PROCESSED and _applies(config, name, end_token_ids):
                processor = _processor(name, value, end_token_ids, device)
                _try_out(processor, pretrained.config.vocab_size, device)
                processors.append(DefaultProcessor(processor, name == "suppress_tokens"))
        except Exception as error:
            raise ValueError(
                f"The {name} of the model's generation config is bad ({summarise(error)}). "
                + how_to_turn_off([name])
            ) from error
    return SamplingParams(**settings)


def _applies(config: Any, name: str, end_token_ids: list[int]) -> bool:
    if name == "min_length" and (config.min_new_tokens is not None or not end_token_ids):
        return False  # as in Transformers
    return is_on(config, name)


def _processor(
    name: str, value: Any, end_token_ids: list[int], device: torch.device
) -> LogitsProcessor:
    """Requests can share these, since none depends on where a prompt ends."""
    from transformers.generation import logits_process as theirs

    match name:
        case "sequence_bias":
            return theirs.SequenceBiasLogitsProcessor(value)
        case "no_repeat_ngram_size":
            return theirs.NoRepeatNGramLogitsProcessor(value)
        case "bad_words_ids":
            return theirs.NoBadWordsLogitsProcessor(value, end_token_ids or None)
        case "min_length":
            return theirs.MinLengthLogitsProcessor(value, end_token_ids, device)
        case "forced_bos_token_id":
            return theirs.ForcedBOSTokenLogitsProcessor(value)
        case _:
            return theirs.SuppressTokensLogitsProcessor(value, device)


def _try_out(processor: LogitsProcessor, vocab_size: int, device: torch.device) -> None:
    """Some check their token ids only when they are called."""
    input_ids = torch.zeros(1, 1, dtype=torch.long, device=device)
    processor(input_ids, torch.zeros(1, vocab_size, device=device))
