"""From a line of the input to the engine's requests, and from their results to its record."""

import dataclasses
import json
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from minipaged import checks
from minipaged.api.chat import split_replies
from minipaged.batch import lines, openai_entries
from minipaged.batch.endings import Failure
from minipaged.batch.lines import BadLine, Line
from minipaged.batch.questions import QuestionReader
from minipaged.engine.choices import Request
from minipaged.outputs import CompletionOutput, RequestOutput
from minipaged.text.reply_format import ReplyFormat

if TYPE_CHECKING:
    from minipaged.batch.openai_format import OpenAIFormat

Json = dict[str, Any]

LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")  # the first decides


class Job(NamedTuple):
    requests: list[Request]
    describe: Callable[[dict[str, RequestOutput]], Json]  # from their results, by request id
    own_limit: int | None  # of new tokens, if the entry has one
    has_tools: bool


class JobReader:
    def __init__(self, questions: QuestionReader, model: str, is_text: bool) -> None:
        self.questions, self.model, self.is_text = questions, model, is_text
        self.has_template = questions.framing.template is not None  # then an entry is only data

    def read(self, line: Line) -> Job:
        """A bad line raises ValueError."""
        fields = self._fields(line)
        if self._is_openai(fields):
            if not isinstance(body := fields.get("body"), dict):
                checks.reject("In OpenAI's batch format, body", "an object", body)
            own = _settings(body)
            return Job(*self._openai.read(fields, own), _own_limit(own), bool(own.get("tools")))
        if self.has_template:
            own, question = {}, self.questions.from_row(fields)
        else:
            own = _settings({name: value for name, value in fields.items() if name != "id"})
            question = self.questions.from_entry(own)
        prompt, params, reply = question
        request = self.questions.validator.make_request(str(line.number), prompt, params)
        describe = partial(_describe, fields.get("id"), reply)
        return Job([request], describe, _own_limit(own), bool(reply and reply.offer))

    def error_record(self, line: Line, failure: Failure) -> Json | None:
        """Only OpenAI's format has such records."""
        try:
            fields = self._fields(line)
        except ValueError:
            return None
        if not self._is_openai(fields):
            return None
        return openai_entries.record(fields.get("custom_id"), error=failure._asdict())

    def _fields(self, line: Line) -> Json:
        if isinstance(line, BadLine):
            raise ValueError(line.text)
        if len(line.text) > lines.LONGEST_LINE:
            raise ValueError(f"It is longer than {lines.LONGEST_LINE:,} characters.")
        return {"prompt": line.text} if self.is_text else _parse(line.text)

    def _is_openai(self, fields: Json) -> bool:
        return not self.has_template and openai_entries.is_openai_entry(fields)

    @cached_property
    def _openai(self) -> "OpenAIFormat":
        try:
            from minipaged.batch.openai_format import OpenAIFormat
        except ModuleNotFoundError as error:
            advice = 'In the clone: pip install ".[serve]"'
            raise OSError(f"OpenAI's batch format needs {error.name}. {advice}") from None
        return OpenAIFormat(self.questions, self.model)


def _settings(fields: Json) -> Json:
    return {name: _whole_numbers(value) for name, value in fields.items() if value is not None}


def _own_limit(fields: Json) -> int | None:
    return next((fields[name] for name in LIMIT_FIELDS if name in fields), None)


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
    if reply:
        result = split_replies(result, reply)
    answers = [_answer(output, reply) for output in result.outputs]
    return {
        "id": user_id,
        **answers[0],
        **({"outputs": answers} if len(answers) > 1 else {}),
        "prompt_tokens": len(result.prompt_token_ids),
        "output_tokens": sum(len(output.token_ids) for output in result.outputs),
    }


def _answer(output: CompletionOutput, reply: ReplyFormat | None) -> Json:
    answer: Json = {"text": output.text, "finish_reason": output.finish_reason}
    if reply:
        answer["content"] = output.content
    if reply and not reply.is_plain:  # it has tools or reasoning
        calls = list(map(dataclasses.asdict, output.tool_calls))
        answer |= {"reasoning": output.reasoning, "tool_calls": calls}
    return answer
