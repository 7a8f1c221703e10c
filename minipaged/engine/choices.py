"""A request for `n` sampled answers, its choices: what each has generated, and when it stops."""

from dataclasses import dataclass

from minipaged.engine.request import BaseRequest, Branch
from minipaged.outputs import CompletionOutput, Logprobs, RequestOutput
from minipaged.sampling.logprobs import PromptRow
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.penalties import TokenCounts
from minipaged.sampling.sampler import Sample, SamplingRow
from minipaged.text.detokenizer import Detokenizer
from minipaged.text.output_text import OutputText
from minipaged.text.token_texts import with_token_texts


@dataclass(eq=False, kw_only=True)
class Request(BaseRequest):
    params: SamplingParams
    seed: int
    hidden_stop_tokens: dict[int, str] | None = None  # special tokens that a stop string contains

    def __post_init__(self) -> None:
        self.branches = [self.new_choice(index) for index in range(self.params.n)]
        first, self.unforked = self.branches[0], self.branches[1:]
        first.sequence.seats = self.params.n
        self.prompt_logprobs: list[Logprobs | None] = [None]  # nothing predicts the first token
        if self.params.prompt_logprobs is not None and len(self.prompt_token_ids) > 1:
            first.sequence.wants_logits_from = 0

    def new_choice(self, index: int) -> "Choice":
        return Choice(self, index)

    def after_step(self) -> dict[Branch, list[Branch]]:
        if self.error:
            self.finish_all("error", f"{type(self.error).__name__}: {self.error}")
        if not self.unforked:
            return {}
        children, self.unforked = self.unforked, []
        return {self.branches[0]: children}

    def detokenizer(self) -> Detokenizer | None:
        if self.tokenizer is None:
            return None
        skip_special, is_text = self.params.skip_special_tokens, self.prompt is not None
        return Detokenizer(self.tokenizer, self.prompt_token_ids, skip_special, is_text)

    def output(self) -> RequestOutput:
        # The prompt's lists are shared between snapshots: they are complete before the first.
        return RequestOutput(
            self.request_id,
            self.prompt,
            self.prompt_token_ids,
            None if self.params.prompt_logprobs is None else self.prompt_logprobs,
            [choice.output() for choice in self.branches],
            self.finished,
            self.branches[0].sequence.num_cached_tokens or 0,
        )


class Choice(Branch):
    """Its tokens. `OutputText` makes them text, and `constrained.py` adds a grammar."""

    request: Request

    def __init__(self, request: Request, index: int) -> None:
        super().__init__(request, request.prompt_token_ids)
        params = request.params
        self.index = index
        self.text = OutputText(
            request.detokenizer(),
            params.stop,
            params.include_stop_str_in_output,
            request.hidden_stop_tokens,
        )
        self.counts = TokenCounts(params, request.prompt_token_ids) if params.has_penalty else None
        self.logprobs: list[Logprobs] = []
        self.cumulative_logprob = 0.0
        self._output: CompletionOutput | None = None  # kept, as a paused choice does not change

    def row_at(self, position: int) -> PromptRow | SamplingRow:
        """The logits at a position predict the token at the next."""
        request, params, token_ids = self.request, self.request.params, self.sequence.token_ids
        if position + 1 < self.prompt_length:
            return PromptRow(token_ids[position + 1], params.prompt_logprobs or 0)
        row = SamplingRow(params, token_ids, self.counts, position + 1, request.seed, self.index)
        self.rule_out_tokens(row)
        return row

    def rule_out_tokens(self, row: SamplingRow) -> None:
        if row.position - self.prompt_length < row.params.min_tokens:
            row.banned = self.request.end_token_ids

    def commit(self, samples: list[Sample]) -> None:
        """Append tokens until one ends the answer. An error fails this request and no other."""
        self._output = None
        try:
            for sample in samples:
                if not self.finish_reason and not self.request.error:
                    self._append(sample)
        except Exception as error:
            self.request.error = error

    def _append(self, sample: Sample) -> None:
        params, token_id = self.request.params, sample.token_id
        if sample.error:
            raise sample.error
        self.sequence.token_ids.append(token_id)
        if self.counts:
            self.counts.add(token_id)
        if sample.logprobs:
            self.logprobs.append(with_token_texts(self.request.tokenizer, sample.logprobs))
            self.cumulative_logprob += sample.logprobs[token_id].logprob

        if self.is_end_token(token_id):
            if params.include_stop_str_in_output and not params.structured_outputs:
                self.text.append(token_id, may_stop=False)
            self.flush_and_finish(
                "stop", token_id if token_id in (params.stop_token_ids or ()) else None
            )
        elif stop_string := self.text.append(token_id, self.num_generated >= params.min_tokens):
            self.flush_and_finish("stop", stop_string)
        else:
            self.finish_if_no_token_can_follow()

    def is_end_token(self, token_id: int) -> bool:
        return token_id in self.request.end_token_ids

    def finish_if_no_token_can_follow(self) -> None:
        if len(self.sequence) >= self.request.max_length:
            self.flush_and_finish("length")

    def flush_and_finish(self, finish_reason: str, stop_reason: int | str | None = None) -> None:
        """Unlike an abort or an error, it releases the text that was held back."""
        self.text.flush()
        self.finish(finish_reason, stop_reason)

    def commit_prompt_logprobs(self, entries: list[Logprobs]) -> None:
        request = self.request
        try:
            entries = [with_token_texts(request.tokenizer, entry) for entry in entries]
        except Exception as error:
            request.error = error
        request.prompt_logprobs += entries
        scored = len(request.prompt_logprobs)
        self.sequence.wants_logits_from = scored - 1 if scored < self.prompt_length else None

    def output(self) -> CompletionOutput:
        if self._output is None or self._output.finish_reason != self.finish_reason:
            has_logprobs = self.request.params.logprobs is not None
            self._output = CompletionOutput(
                self.index,
                self.text.visible,
                self.token_ids,
                list(self.logprobs) if has_logprobs else None,
                self.cumulative_logprob if has_logprobs else None,
                self.finish_reason,
                self.stop_reason,
            )
        return self._output
