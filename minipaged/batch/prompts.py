"""Reading the input: one prompt a line, as text or as JSON."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minipaged import checks
from minipaged.api.chat import prepare_turn
from minipaged.batch.text_files import open_text
from minipaged.engine.choices import Request
from minipaged.engine.validator import Validator
from minipaged.sampling.params import SamplingParams
from minipaged.sampling.structured import with_response_format
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.tools import read_offer

LONGEST_LINE = 2**22  # characters
PROMPT_FIELDS = ("prompt", "prompt_token_ids", "messages")
TOOL_FIELDS = {"tools": None, "tool_choice": None, "parallel_tool_calls": True}  # and defaults
SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "logits_processors",
    "logprobs",
    "prompt_logprobs",
}


class Line(NamedTuple):
    number: int
    text: str


@dataclasses.dataclass(frozen=True)
class PromptFile:
    path: Path
    encoding: str | None

    def __iter__(self) -> Iterator[Line]:
        """The lines that are not blank."""
        advice = "Name its encoding, as in --encoding cp1252 or --encoding shift_jis."
        with open_text(self.path, self.encoding, advice) as file:
            for number, text in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                rest = text
                while rest and not rest.endswith("\n"):  # skip what is left of an overlong line
                    rest = file.readline(LONGEST_LINE)
                text = text.removesuffix("\n").removeprefix("\ufeff")
                if text.strip():
                    yield Line(number, text)

    def make_request(
        self, line: Line, validator: Validator, defaults: SamplingParams
    ) -> tuple[Request, Any, ReplyFormat | None]:
        """The request, the user's id for it, and a chat's format. A bad line raises ValueError."""
        if len(line.text) > LONGEST_LINE:
            raise ValueError(f"It is longer than {LONGEST_LINE:,} characters.")
        is_json = self.path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        fields: dict[str, Any] = _parse(line.text) if is_json else {"prompt": line.text}
        user_id = fields.pop("id", None)
        prompt = {name: fields.pop(name) for name in PROMPT_FIELDS if name in fields}
        if len(prompt) != 1:
            raise ValueError(f"It needs exactly one of {', '.join(PROMPT_FIELDS)}.")
        offer = read_offer(*(fields.pop(name, default) for name, default in TOOL_FIELDS.items()))
        if offer and "messages" not in prompt:
            raise ValueError("tools need messages, not a prompt.")
        fields["structured_outputs"] = with_response_format(
            fields.pop("response_format", None), fields.get("structured_outputs")
        )
        for name in fields.keys() - SAMPLING_FIELDS:
            raise ValueError(f"{name[:80]!r} is not supported. Data of your own can go in 'id'.")
        if isinstance(bias := fields.get("logit_bias"), dict):  # JSON's keys are strings
            fields["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in bias.items()}
        params, reply = dataclasses.replace(defaults, **fields), None
        if "messages" in prompt:
            prompt, params, reply = prepare_turn(validator, prompt["messages"], params, offer, {})
        return validator.make_request(str(line.number), prompt, params), user_id, reply


def _parse(text: str) -> dict[str, Any]:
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
    return {name: value for name, value in fields.items() if value is not None}
