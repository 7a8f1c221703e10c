"""From a line of the input to the engine's requests, and from their results to its record."""

import dataclasses
import json
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from minipaged import checks
from minipaged.api.chat import prepare_turn, split_replies
from minipaged.batch import lines
from minipaged.batch.lines import BadLine, Line
from minipaged.engine.choices import Request
from minipaged.engine.validator import Validator
from minipaged.outputs import CompletionOutput, RequestOutput
from minipaged.sampling.params import SamplingParams, with_implied_temperature
from minipaged.sampling.structured import with_response_format
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.tools import read_offer

if TYPE_CHECKING:
    from minipaged.batch.openai_format import OpenAIFormat

Json = dict[str, Any]

PROMPT_FIELDS = ("prompt", "prompt_token_ids", "messages")
# Clients send these as their defaults, so they do not ask for sampling.
NEUTRAL: dict[str, tuple[int, ...]] = {"n": (1,), "top_p": (1,), "top_k": (0, -1), "min_p": (0,)}
TOOL_FIELDS = {"tools": None, "tool_choice": None, "parallel_tool_calls": True}  # and defaults
SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "logits_processors",
    "logprobs",
    "prompt_logprobs",
}


class Job(NamedTuple):
    requests: list[Request]
    describe: Callable[[dict[str, RequestOutput]], Json]  # from their results, by request id


class JobReader:
    def __init__(self, validator: Validator, model: str, flags: Json, is_text: bool) -> None:
        """`flags` are the command's sampling settings, which a line's own replace."""
        self.validator, self.model, self.flags, self.is_text = validator, model, flags, is_text

    def read(self, line: Line) -> Job:
        """A bad line raises ValueError."""
        if isinstance(line, BadLine):
            raise ValueError(line.text)
        if len(line.text) > lines.LONGEST_LINE:
            raise ValueError(f"It is longer than {lines.LONGEST_LINE:,} characters.")
        fields: Json = {"prompt": line.text} if self.is_text else _parse(line.text)
        if fields.keys() & {"custom_id", "url", "body"} and not fields.keys() & PROMPT_FIELDS:
            if not isinstance(body := fields.get("body"), dict):
                checks.reject("In OpenAI's batch format, body", "an object", body)
            return Job(*self._openai.read(fields | {"body": self._settings(body)}, body))
        user_id = fields.pop("id", None)
        fields = self._settings(fields)
        prompt = {name: fields.pop(name) for name in PROMPT_FIELDS if name in fields}
        if len(prompt) != 1:
            raise ValueError(f"It needs exactly one of {', '.join(PROMPT_FIELDS)}.")
        offer = read_offer(*(fields.pop(name, default) for name, default in TOOL_FIELDS.items()))
        if offer and "messages" not in prompt:
            raise ValueError("tools need messages, not a prompt.")
        params, reply = self._params(fields), None
        if "messages" in prompt:
            messages = prompt["messages"]
            prompt, params, reply = prepare_turn(self.validator, messages, params, offer, {})
        request = self.validator.make_request(str(line.number), prompt, params)
        return Job([request], partial(_describe, user_id, reply))

    def _settings(self, fields: Json) -> Json:
        own = {name: _whole_numbers(value) for name, value in fields.items() if value is not None}
        telling = {name: own[name] for name in own if own[name] not in NEUTRAL.get(name, ())}
        return with_implied_temperature(self.validator.default_params, self.flags | telling) | own

    def _params(self, fields: Json) -> SamplingParams:
        fields["structured_outputs"] = with_response_format(
            fields.pop("response_format", None), fields.get("structured_outputs")
        )
        if unknown := fields.keys() - SAMPLING_FIELDS:
            name = min(unknown)
            raise ValueError(f"{name[:80]!r} is not supported. Data of your own can go in 'id'.")
        if isinstance(bias := fields.get("logit_bias"), dict):  # JSON's keys are strings
            fields["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in bias.items()}
        return dataclasses.replace(self.validator.default_params, **fields)

    @cached_property
    def _openai(self) -> "OpenAIFormat":
        try:
            from minipaged.batch.openai_format import OpenAIFormat
        except ModuleNotFoundError as error:
            advice = 'In the clone: pip install ".[serve]"'
            raise OSError(f"OpenAI's batch format needs {error.name}. {advice}") from None
        return OpenAIFormat(self.validator, self.model)


def _parse(text: str) -> Json:
    try:
        fields = json.loads(text)
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()  # its id will be written
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON: {error.msg}, at column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise ValueError("It holds NaN, a huge number, broken Unicode or deep nesting.") from None
    if isinstance(fields, str):
        return {"prompt": fields}
    if not isinstance(fields, dict):
        checks.reject("A line", 'a string or an object such as {"prompt": "Hi"}', fields)
    return fields


def _whole_numbers(value: Any, is_item: bool = False) -> Any:
    """pandas writes 9 as 9.0 in a column that has gaps."""
    if isinstance(value, list) and not is_item:
        return [_whole_numbers(item, True) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def _describe(user_id: Any, reply: ReplyFormat | None, results: dict[str, RequestOutput]) -> Json:
    (result,) = results.values()
    if reply and not reply.is_plain:
        result = split_replies(result, reply)
    answers = list(map(_answer, result.outputs))
    return {
        "id": user_id,
        **answers[0],
        **({"outputs": answers} if len(answers) > 1 else {}),
        "prompt_tokens": len(result.prompt_token_ids),
        "output_tokens": sum(len(output.token_ids) for output in result.outputs),
    }


def _answer(output: CompletionOutput) -> Json:
    answer: Json = {"text": output.text, "finish_reason": output.finish_reason}
    if output.content is not None:  # a chat with tools or reasoning
        calls = list(map(dataclasses.asdict, output.tool_calls))
        answer |= {"content": output.content, "reasoning": output.reasoning, "tool_calls": calls}
    return answer
