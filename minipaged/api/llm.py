"""`LLM`: text in, text out."""

import dataclasses
import uuid
from collections import abc
from collections.abc import Callable, Generator, Mapping
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from minipaged import checks
from minipaged.api.assembly import build_engine
from minipaged.api.call import Call
from minipaged.api.chat import prepare_turn, split_replies
from minipaged.api.shared_engine import SharedEngine
from minipaged.api.stream import stream_text
from minipaged.config import DEFAULT_MODEL, EngineConfig
from minipaged.engine.interrupts import defer_interrupts, raise_deferred_interrupt
from minipaged.engine.request import BaseRequest
from minipaged.engine.validator import Prompt
from minipaged.outputs import BeamSearchOutput, RequestOutput
from minipaged.sampling.params import BeamSearchParams, SamplingParams
from minipaged.text.chat import Conversation, template_options
from minipaged.text.tools import read_offer

Params = SamplingParams | abc.Sequence[SamplingParams] | None
R = TypeVar("R")


class LLM:
    """A model, its KV pool and the engine that runs them.

    `model` is a hub name, a folder or a loaded Transformers model. The options are the fields of
    `EngineConfig`; docs/api.md describes them.
    """

    def __init__(self, model: Any = DEFAULT_MODEL, **options: Any) -> None:
        self.engine = build_engine(model, EngineConfig(**options))
        self._shared = SharedEngine(self.engine)  # so that any thread may call

    def generate(
        self,
        prompts: Prompt | abc.Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Complete the prompts in one continuous batch. The results keep their order."""
        requests = _make_requests(self.engine.validator.make_request, prompts, sampling_params)
        self._complete(requests, use_tqdm)
        return [request.output() for request in requests]

    @defer_interrupts()  # so that Ctrl-C is raised only between two steps
    def _complete(self, requests: abc.Sequence[BaseRequest], use_tqdm: bool) -> None:
        call = Call(requests, final_only=True)
        bar = tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm)
        try:
            self._shared.submit(call)
            while not call.is_over:
                _show_progress(bar, call)
                raise_deferred_interrupt()
                self._shared.step(unless=lambda: call.is_over)
            _show_progress(bar, call)
        finally:
            self._shared.abort(call)  # whatever has not finished
            bar.close()
        call.raise_if_failed()

    def beam_search(
        self,
        prompts: Prompt | abc.Sequence[Prompt],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
    ) -> list[BeamSearchOutput]:
        """For each prompt, the `beam_width` most likely answers that the search finds."""
        requests = _make_requests(self.engine.validator.make_beam_request, prompts, params)
        self._complete(requests, use_tqdm)
        return [request.result() for request in requests]

    def chat(
        self,
        messages: Conversation | abc.Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        tools: abc.Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        offer = read_offer(tools, tool_choice, parallel_tool_calls)
        options = template_options(
            chat_template_kwargs,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            reasoning_effort=reasoning_effort,
        )
        is_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list)
        turns = _make_requests(
            lambda _, each, own: prepare_turn(self.engine.validator, each, own, offer, options),
            messages if is_many else [messages],
            sampling_params,
        )
        prompts, params = [turn.prompt for turn in turns], [turn.params for turn in turns]
        results = self.generate(prompts, params, use_tqdm=use_tqdm)
        return [split_replies(each, turn.reply) for each, turn in zip(results, turns, strict=True)]

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[str, None, None]:
        """Yield the answer to a prompt or a conversation in pieces. Closing this aborts it."""
        self.engine.validator.require_tokenizer("stream")
        reply = None
        if isinstance(prompt, list):
            options = template_options(chat_template_kwargs)
            prompt, sampling_params, reply = prepare_turn(
                self.engine.validator, prompt, sampling_params, None, options
            )
        (request,) = _make_requests(self.engine.validator.make_request, [prompt], sampling_params)
        if request.params.n > 1:
            raise ValueError("stream yields one answer. For n above 1, use generate or AsyncLLM.")
        return stream_text(self._shared, request, reply)

    def get_tokenizer(self) -> Any:
        return self.engine.validator.require_tokenizer("get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the checkpoint's generation config."""
        return dataclasses.replace(self.engine.validator.default_params)

    def reset_prefix_cache(self) -> None:
        self._shared.between_steps_and_wait(self.engine.reset_prefix_cache)

    def close(self) -> None:
        """Abort every request, and free the weights and the pool."""
        self._shared.close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _show_progress(bar: tqdm, call: Call) -> None:
    if not bar.disable and call.num_finished > bar.n:
        if call.num_finished_tokens:  # a beam search reports none
            rate = call.num_finished_tokens / max(bar.format_dict["elapsed"], 1e-3)
            bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
        bar.update(call.num_finished - bar.n)


def _make_requests(make: Callable[[str, Any, Any], R], prompts: Any, params: Any) -> list[R]:
    """Check them all before any is queued."""
    prompts = [prompts] if isinstance(prompts, str | Mapping) else prompts
    if not isinstance(prompts, abc.Sequence) or not prompts:
        checks.reject("prompts", "a prompt or a non-empty list of prompts", prompts)
    each = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise ValueError(f"Got {len(prompts)} prompts but {len(each)} SamplingParams.")
    requests = []
    for index, (prompt, own_params) in enumerate(zip(prompts, each, strict=True)):
        try:
            requests.append(make(uuid.uuid4().hex, prompt, own_params))
        except ValueError as error:
            where = f"prompts[{index}]: " if len(prompts) > 1 else ""
            raise ValueError(f"{where}{error}") from None
    return requests
