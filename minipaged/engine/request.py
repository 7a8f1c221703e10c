"""A user's request while it lives: what was asked, what has been generated, and when to stop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from minipaged.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from minipaged.sampling.params import SamplingParams
from minipaged.sequence import Sequence
from minipaged.text.detokenizer import Detokenizer, token_text
from minipaged.text.output_text import OutputText
from minipaged.text.tokenizer import Tokenizer


class Sample(NamedTuple):
    token_id: int  # -1 if none could be drawn
    logprobs: Logprobs | None


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        prompt_token_ids: list[int],
        params: SamplingParams,
        *,
        seed: int,
        max_length: int,
        end_token_ids: frozenset[int],
        tokenizer: Tokenizer | None,
    ) -> None:
        self.request_id = request_id
        self.arrival_time = time.monotonic()
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.params = params
        self.seed = seed
        self.max_length = max_length  # of prompt and output together
        self.end_token_ids = end_token_ids  # the model's own and the caller's stop tokens
        self.tokenizer = tokenizer
        self.prompt_logprobs: list[Logprobs | None] = [None]  # nothing predicts the first token
        self.error: Exception | None = None
        # Only the first is scheduled. The others fork from it once the prompt is computed.
        self.choices = [Choice(self, index) for index in range(params.n)]
        self.unforked = self.choices[1:]
        if params.prompt_logprobs is not None:
            self.choices[0].sequence.wants_logits_from = 0

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def branch(self) -> dict["Choice", list["Choice"]]:
        """Called when choices have advanced. Returns the forks to make: parent -> children."""
        children, self.unforked = self.unforked, []
        return {self.choices[0]: children} if children else {}

    def detokenizer(self) -> Detokenizer | None:
        if self.tokenizer is None:
            return None
        skip_special, is_text = self.params.skip_special_tokens, self.prompt is not None
        return Detokenizer(self.tokenizer, self.prompt_token_ids, skip_special, is_text)

    def output(self) -> RequestOutput:
        # The prompt's lists are shared between snapshots: they are complete before the first.
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=None if self.params.prompt_logprobs is None else self.prompt_logprobs,
            outputs=[choice.output() for choice in self.choices],
            finished=self.finished,
            num_cached_tokens=self.choices[0].sequence.num_cached_tokens or 0,
        )


class Choice:
    """One answer to a request. The scheduler sees only its `sequence`."""

    def __init__(self, request: Request, index: int) -> None:
        self.request = request
        self.index = index
        self.prompt_length = len(request.prompt_token_ids)
        self.sequence = Sequence(list(request.prompt_token_ids))
        params = request.params
        self.text = OutputText(
            request.detokenizer(), params.stop, params.include_stop_str_in_output
        )
        self.logprobs: list[Logprobs] = []
        self.cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    @property
    def num_generated(self) -> int:
        return len(self.sequence) - self.prompt_length

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.token_ids[self.prompt_length :]

    def advance(self, sample: Sample) -> None:
        """Take a new token, and finish if it is time to."""
        with self.containing_errors():
            if self.request.error is None:
                self._append(sample)
            if self.finish_reason:
                self.text.flush()
        if error := self.request.error:
            self.finish_reason, self.stop_reason = "error", f"{type(error).__name__}: {error}"

    def _append(self, sample: Sample) -> None:
        request, params, token_id = self.request, self.request.params, sample.token_id
        if token_id < 0:
            raise ValueError("Nothing to sample: the logits hold NaN, or every token is ruled out.")
        self.sequence.token_ids.append(token_id)
        if sample.logprobs and params.logprobs is not None:
            self.logprobs.append(self._with_text(sample.logprobs))
            self.cumulative_logprob += sample.logprobs[token_id].logprob

        if token_id in request.end_token_ids:
            if params.include_stop_str_in_output:
                self.text.append(token_id, may_stop=False)
            self.finish_reason = "stop"
            self.stop_reason = token_id if token_id in (params.stop_token_ids or ()) else None
        elif stop := self.text.append(token_id, may_stop=self.num_generated >= params.min_tokens):
            self.finish_reason, self.stop_reason = "stop", stop
        elif len(self.sequence) >= request.max_length:
            self.finish_reason = "length"

    def add_prompt_logprobs(self, entries: list[Logprobs]) -> None:
        with self.containing_errors():
            entries = [self._with_text(entry) for entry in entries]
        self.request.prompt_logprobs += entries
        scored = len(self.request.prompt_logprobs)
        self.sequence.wants_logits_from = scored - 1 if scored < self.prompt_length else None

    @contextmanager
    def containing_errors(self) -> Iterator[None]:
        """An error in here ends this request at its next token, and harms no other."""
        try:
            yield
        except Exception as error:
            self.request.error = self.request.error or error

    def _with_text(self, logprobs: Logprobs) -> Logprobs:
        if (tokenizer := self.request.tokenizer) is None:
            return logprobs
        return {
            token_id: Logprob(entry.logprob, entry.rank, token_text(tokenizer, token_id))
            for token_id, entry in logprobs.items()
        }

    def output(self) -> CompletionOutput:
        has_logprobs = self.request.params.logprobs is not None
        return CompletionOutput(
            index=self.index,
            text=self.text.visible,
            token_ids=self.token_ids,
            logprobs=list(self.logprobs) if has_logprobs else None,
            cumulative_logprob=self.cumulative_logprob if has_logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
        )
