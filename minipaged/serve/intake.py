"""From an HTTP body to the engine's requests. What is too large is refused before tokenising."""

import dataclasses
import inspect
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import pydantic_core

from minipaged import checks
from minipaged.api.chat import Turn, prepare_turn
from minipaged.engine.choices import Request
from minipaged.engine.validator import PromptTooLongError, Validator
from minipaged.sampling.params import SamplingParams, with_implied_settings
from minipaged.sampling.structured import with_response_format
from minipaged.serve import limits, protocol
from minipaged.serve.answers import Answers
from minipaged.serve.caller import Caller, cache_salt
from minipaged.serve.errors import CONTEXT_EXCEEDED, ApiError, context_length_exceeded
from minipaged.serve.prompts import fit_text, most_characters, require_short, truncate
from minipaged.serve.response_store import ResponseStore
from minipaged.serve.responses_history import HistoryReader, without_oldest_turns
from minipaged.serve.responses_input import ResponseRequest
from minipaged.serve.responses_output import ResponseAnswer
from minipaged.text.chat import template_options
from minipaged.text.detokenizer import decode
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.tokenizer import added_around, encode
from minipaged.text.tools import read_offer

Json = dict[str, Any]


class Intake:
    """A line of a batch file comes with no caller. It gets no default salt, and is not stored."""

    def __init__(self, validator: Validator, names: list[str], chat_template: str | None) -> None:
        self.validator = validator
        self.tokenizer = validator.require_tokenizer("The server")
        self.names = names
        self.chat_template = chat_template
        self.can_chat = bool(chat_template or self.tokenizer.chat_template)
        self.store = ResponseStore()
        # Through these, a client could run a template of its own.
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        self._not_for_clients = {*parameters, "messages", "tokenizer", "self"}

    def completion(self, asked: protocol.Completion, caller: Caller | None = None) -> Answers:
        if asked.best_of not in (None, 1, asked.n):
            raise ApiError(400, "best_of is supported only when it equals n.", "best_of")
        only_echo = asked.echo and asked.max_tokens == 0  # one token is drawn, and not shown
        wanted = {asked.prompt_logprobs, asked.logprobs if asked.echo else None}
        params = self._params(
            asked,
            max_tokens=1 if only_echo else asked.max_tokens,
            logprobs=asked.logprobs,
            prompt_logprobs=max((each for each in wanted if each is not None), default=None),
        )
        requests = self._requests(asked, caller, self._prompts(asked, params), params)
        return Answers(asked, requests, self.names[0])

    def chat(self, asked: protocol.Chat, caller: Caller | None = None) -> Answers:
        request, reply = self._chat_request(asked, caller)
        return Answers(asked, [request], self.names[0], reply)

    def response(self, asked: ResponseRequest, caller: Caller | None = None) -> ResponseAnswer:
        reader = HistoryReader(self.store, caller.credential if caller else None)
        history = reader.read(asked.previous_response_id, asked.input)
        if asked.truncation == "auto":
            history = without_oldest_turns(history, partial(self._leaves_room, asked))
        request, reply = self._chat_request(asked.as_chat(history), caller)
        keep = None
        if caller and asked.store:
            keep = partial(self.store.add, caller.credential, pydantic_core.to_json(history))
        return ResponseAnswer(asked, request, reply, self.names[0], keep)

    def _leaves_room(self, asked: ResponseRequest, history: list[Json]) -> bool:
        if len(history) >= limits.MESSAGES:
            return False
        try:
            turn = self._chat_turn(asked.as_chat(history))
        except ApiError as error:
            if error.code == CONTEXT_EXCEEDED:
                return False
            raise
        context = self.validator.max_length
        room = min(asked.max_output_tokens or context // 4, context // 2)
        return len(turn.prompt["prompt_token_ids"]) + room <= context

    def _chat_request(
        self, asked: protocol.Chat, caller: Caller | None
    ) -> tuple[Request, ReplyFormat]:
        turn = self._chat_turn(asked)
        prompt = truncate(self.validator, asked, asked.max_tokens, turn.prompt)
        return self._requests(asked, caller, [prompt], turn.params)[0], turn.reply

    def _chat_turn(self, asked: protocol.Chat) -> Turn:
        if asked.top_logprobs and not asked.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if asked.max_completion_tokens is not None:
            asked.max_tokens = asked.max_completion_tokens
        limit = asked.max_tokens
        if limit is None and not self.validator.has_default_length:
            limit = self.validator.max_model_len  # 16 is the default of completions alone
            if asked.logprobs:
                limit = min(limit, limits.LOGPROBS // (asked.n or 1) // (1 + asked.top_logprobs))
        logprobs = asked.top_logprobs if asked.logprobs else None
        params = self._params(
            asked, max_tokens=limit, logprobs=logprobs, prompt_logprobs=asked.prompt_logprobs
        )
        fit = partial(fit_text, self.validator, asked)
        return self._turn(asked, params, fit, asked.add_special_tokens)

    def tokenize(self, asked: protocol.Tokenize) -> dict[str, Any]:
        self.require_model(asked.model)
        if (asked.prompt is None) == (not asked.messages):
            raise ApiError(400, "Give either prompt or messages.", "prompt")
        if asked.prompt is None:
            fit = partial(require_short, self.validator, param="messages")
            is_asked = "add_special_tokens" in asked.model_fields_set  # else the template has
            turn = self._turn(asked, None, fit, is_asked and asked.add_special_tokens)
            tokens = turn.prompt["prompt_token_ids"]
        else:
            require_short(self.validator, asked.prompt, "prompt")
            tokens = encode(self.tokenizer, asked.prompt, asked.add_special_tokens)
        context = self.validator.max_length
        return {"count": len(tokens), "max_model_len": context, "tokens": tokens}

    def detokenize(self, asked: protocol.Detokenize) -> dict[str, Any]:
        self.require_model(asked.model)
        checks.integer(
            "The number of tokens", len(asked.tokens), 0, most_characters(self.validator)
        )
        token_ids = self.validator.check_token_ids("tokens", asked.tokens)
        return {"prompt": decode(self.tokenizer, token_ids, skip_special_tokens=False)}

    def require_model(self, name: str | None) -> None:
        if name and name not in self.names:
            problem = f"There is no model {name[:200]!r} here, only {self.names[0]!r}."
            raise ApiError(404, problem, "model", "model_not_found")

    def _params(self, asked: protocol.Generation, **more: Any) -> SamplingParams:
        self.require_model(asked.model)
        fields = {name: getattr(asked, name) for name in protocol.Sampling.model_fields} | more
        given = {name: value for name, value in fields.items() if value is not None}
        if not all(key.isdecimal() and len(key) < 20 for key in asked.logit_bias):
            raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias")
        given["logit_bias"] = {int(key): bias for key, bias in asked.logit_bias.items()}
        if asked.top_p == 0:  # OpenAI reads it as the best token alone
            given |= {"top_p": 1.0, "top_k": 1}
        if asked.stop is not None:
            given["stop"] = [stop for stop in asked.stop if stop]
        given["structured_outputs"] = with_response_format(
            asked.response_format, asked.structured_outputs
        )
        defaults = self.validator.default_params
        return dataclasses.replace(defaults, **with_implied_settings(defaults, given))

    def _prompts(self, asked: protocol.Completion, params: SamplingParams) -> list[Json]:
        prompt, validator = asked.prompt, self.validator
        is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        each = prompt if is_many else [prompt]
        checks.integer("The number of prompts", len(each), 1, limits.PROMPTS)
        checks.integer("n times the number of prompts", params.n * len(each), 1, limits.ANSWERS)
        for one in each:
            if not isinstance(one, str | list):
                checks.reject("prompt", "a string, token ids, or a list of either", one)
        each = [fit_text(validator, asked, one) if isinstance(one, str) else one for one in each]
        prompts: list[Json] = []
        for one in each:
            text = one if isinstance(one, str) else None
            ids = one if text is None else encode(self.tokenizer, text, asked.add_special_tokens)
            whole = {"prompt": text, "prompt_token_ids": ids}
            prompts.append(truncate(validator, asked, params.max_tokens, whole))
        return prompts

    def _turn(
        self,
        asked: protocol.Conversation,
        params: SamplingParams | None,
        fit: Callable[[str], str],
        adds_start: bool,
    ) -> Turn:
        """Its text is never encoded again: that could turn a user's words into control tokens."""
        if not self.can_chat:
            raise ValueError("This model has no chat template. Use /v1/completions.")
        if refused := self._not_for_clients & asked.chat_template_kwargs.keys():
            problem = f"chat_template_kwargs may not set {min(refused)}."
            raise ApiError(400, problem, "chat_template_kwargs")
        messages = [message.model_dump(exclude_none=True) for message in asked.messages]
        for message in messages:
            message["role"] = message["role"].replace("developer", "system")  # OpenAI's new name
        options = template_options(
            asked.chat_template_kwargs,
            chat_template=self.chat_template,
            add_generation_prompt=asked.add_generation_prompt,
            continue_final_message=asked.continue_final_message,
            reasoning_effort=asked.reasoning_effort,
        )
        offer = read_offer(asked.tools, asked.tool_choice, asked.parallel_tool_calls)
        turn = prepare_turn(self.validator, messages, params, offer, options, fit)
        if not adds_start:
            return turn
        start, _ = added_around(self.tokenizer)
        token_ids = [*start, *turn.prompt["prompt_token_ids"]]
        return turn._replace(prompt=turn.prompt | {"prompt_token_ids": token_ids})

    def _requests(
        self,
        asked: protocol.Generation,
        caller: Caller | None,
        prompts: list[Json],
        params: SamplingParams,
    ) -> list[Request]:
        salt, make = {"cache_salt": cache_salt(asked, caller)}, self.validator.make_request
        try:
            requests = [make(uuid.uuid4().hex, prompt | salt, params) for prompt in prompts]
        except PromptTooLongError as error:
            option = self.validator.pool_option
            problem = str(error).replace(option, f"--{option.replace('_', '-')}")
            most = self.validator.max_length
            raise context_length_exceeded(most, problem, asked.PROMPT_FIELD) from None
        if (count := _most_logprobs(asked, requests, params)) > limits.LOGPROBS:
            raise ValueError(
                f"That could be {count:,} logprobs or echoed tokens, and {limits.LOGPROBS:,} "
                "are allowed. Lower max_tokens, n or logprobs."
            )
        return requests


def _most_logprobs(
    asked: protocol.Generation, requests: list[Request], params: SamplingParams
) -> int:
    """How many entries the reply could hold. An echoed token counts as one."""
    prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
    output_tokens = sum(request.max_length for request in requests) - prompt_tokens
    per_token, count = 1 + (params.logprobs or 0), 0
    if getattr(asked, "echo", False):
        count += prompt_tokens * per_token
    if params.logprobs is not None:
        count += output_tokens * per_token
    if asked.prompt_logprobs is not None:
        count += prompt_tokens * (1 + asked.prompt_logprobs)
    return count * params.n
