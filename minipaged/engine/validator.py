"""Checks a prompt and its parameters, and turns them into a Request that is sure to finish."""

import dataclasses
import random
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from minipaged import checks
from minipaged.engine.beams import BeamRequest
from minipaged.engine.choices import Request
from minipaged.engine.constrained import ConstrainedRequest, make_mask_rules
from minipaged.sampling.grammar import GrammarCompiler
from minipaged.sampling.params import BeamSearchParams, SamplingParams
from minipaged.text.tokenizer import Tokenizer, encode
from minipaged.text.tool_formats import Parsers
from minipaged.text.turn_writer import TurnWriter

Prompt = str | Mapping[str, Any]  # text, {"prompt": text} or {"prompt_token_ids": ids}


class PromptTooLongError(ValueError):
    pass


class Validator:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        max_model_len: int,
        pool_slots: int,
        end_token_ids: frozenset[int],
        default_params: SamplingParams,
        seed: int | None,
        parsers: Parsers,
        pool_option: str,
        has_default_length: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.pool_option = pool_option  # the one that sized the pool
        # A sequence must end here, since it could not grow even if it ran alone.
        self.max_length = min(max_model_len, pool_slots)
        self.end_token_ids = end_token_ids
        self.default_params = default_params
        self.has_default_length = has_default_length  # the checkpoint set its `max_tokens`
        self._parsers = parsers
        self.grammars = GrammarCompiler(tokenizer, vocab_size)
        self._seeds = random.Random(seed)

    def make_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None
    ) -> Request:
        params = self.check_params(params)
        fields = self._common_fields(request_id, prompt, params.max_tokens, params.ignore_eos)
        fields["end_token_ids"] |= frozenset(params.stop_token_ids or ())
        fields["hidden_stop_tokens"] = self._hidden_stop_tokens(params)
        if not (params.structured_outputs or params.allowed_token_ids or params.bad_words):
            return Request(**fields, params=params, seed=self._choose_seed(params))
        rules = make_mask_rules(
            params, fields["end_token_ids"], self.tokenizer, self.grammars, self.vocab_size
        )
        seed = self._choose_seed(params)
        return ConstrainedRequest(**fields, params=params, seed=seed, mask_rules=rules)

    def _choose_seed(self, params: SamplingParams) -> int:
        return self._seeds.getrandbits(64) if params.seed is None else params.seed

    def make_beam_request(
        self, request_id: str, prompt: Prompt, params: BeamSearchParams
    ) -> BeamRequest:
        if not isinstance(params, BeamSearchParams):
            checks.reject("params", "a BeamSearchParams", params)
        params = dataclasses.replace(params)
        fields = self._common_fields(request_id, prompt, params.max_tokens, params.ignore_eos)
        self._seeds.getrandbits(64)  # unused, but later requests' seeds depend on its being drawn
        # Enough candidates to fill the beams even if each beam's best are all end tokens.
        count = min(params.beam_width * max(2, 1 + len(self.end_token_ids)), self.vocab_size)
        return BeamRequest(**fields, params=params, num_candidates=count)

    def _common_fields(
        self, request_id: str, prompt: Prompt, max_tokens: int | None, ignore_eos: bool
    ) -> dict[str, Any]:
        if not isinstance(request_id, str):
            checks.reject("request_id", "a string", request_id)
        text, token_ids = self._read_prompt(prompt)
        self._check_fit(len(token_ids))
        salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
        if salt is not None and not (isinstance(salt, str) and salt):
            checks.reject("cache_salt", "a non-empty string", salt)
        return {
            "request_id": request_id,
            "prompt": text,
            "prompt_token_ids": self.check_token_ids("the prompt", token_ids),
            "max_length": min(self.max_length, len(token_ids) + (max_tokens or self.max_length)),
            "end_token_ids": frozenset() if ignore_eos else self.end_token_ids,
            "tokenizer": self.tokenizer,
            "cache_salt": salt,
        }

    @cached_property
    def added_tokens(self) -> dict[int, Any]:
        """Special tokens are among these. The tokenizer would build the dict at every call."""
        return self.require_tokenizer("A special token").added_tokens_decoder

    @cached_property
    def turn_writer(self) -> TurnWriter:
        """For `api/chat.py`, which turns a conversation into a prompt."""
        return TurnWriter(self.require_tokenizer("chat"), self._parsers)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, but skip_tokenizer_init is set.")
        return self.tokenizer

    def check_params(self, params: SamplingParams | None) -> SamplingParams:
        params = self.default_params if params is None else params
        if not isinstance(params, SamplingParams):
            checks.reject("sampling_params", "a SamplingParams", params)
        # Our own copy, checked again: the caller may have changed the object, or may yet.
        params = dataclasses.replace(params)
        self.check_token_ids("stop_token_ids", params.stop_token_ids or ())
        self.check_token_ids("logit_bias", params.logit_bias or ())
        self.check_token_ids("allowed_token_ids", params.allowed_token_ids or ())
        for name in ("logprobs", "prompt_logprobs"):
            checks.integer(name, getattr(params, name) or 0, 0, self.vocab_size)
        if params.stop:
            self.require_tokenizer("A stop string")
        for name in ("structured_outputs", "bad_words"):
            if getattr(params, name):
                self.require_tokenizer(name)
        return params

    def _hidden_stop_tokens(self, params: SamplingParams) -> dict[int, str]:
        """Special tokens that a stop string contains, and that the text will leave out."""
        if not (params.stop and params.skip_special_tokens):
            return {}
        stops, added = "\n".join(params.stop), self.added_tokens.items()
        return {i: token.content for i, token in added if token.special and token.content in stops}

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, Sequence[int]]:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        known = {"prompt", "prompt_token_ids", "cache_salt"}
        if not isinstance(fields, Mapping) or not fields or not known.issuperset(fields):
            checks.reject("A prompt", 'a string or {"prompt_token_ids": [...]}', prompt)
        text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if token_ids is None:
            token_ids = encode(self.require_tokenizer("A text prompt"), text)
        elif hasattr(token_ids, "tolist"):  # a tensor or an array
            token_ids = token_ids.tolist()
        if not isinstance(token_ids, list | tuple | range):
            checks.reject("prompt_token_ids", "a list of integers", token_ids)
        if not token_ids:
            raise ValueError("The prompt is empty: it needs at least one token.")
        return text, token_ids

    def check_token_ids(self, where: str, token_ids: Iterable[Any]) -> list[int]:
        name, last = f"A token id in {where}", self.vocab_size - 1
        return [checks.integer(name, token_id, 0, last) for token_id in token_ids]

    def _check_fit(self, length: int) -> None:
        if length >= self.max_length:
            is_pool = self.max_length < self.max_model_len
            name = "the KV pool" if is_pool else "max_model_len"
            advice = f", or enlarge the pool ({self.pool_option})" if is_pool else ""
            raise PromptTooLongError(
                f"The prompt has {length} tokens, but {name} allows {self.max_length} for the "
                f"prompt and at least one new token. Shorten it{advice}."
            )
