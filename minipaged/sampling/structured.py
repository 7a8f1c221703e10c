"""What an answer must look like. Each of the five kinds becomes a grammar, in Lark's notation."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from minipaged import checks
from minipaged.sampling.json_schema import Check, schema_check, schema_rule

LONGEST_GRAMMAR = 2_000_000  # characters; room for the schemas of an answer and of its tools
LONGEST_GBNF = 50_000  # it is converted in Python, which slows the engine's thread meanwhile


@checks.known_options("StructuredOutputsParams")
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one field. docs/structured-output.md describes them."""

    json: Any = None  # a schema: a dict, its text, or a pydantic class
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        given = [name for name, value in values.items() if value is not None and value is not False]
        if len(given) != 1:
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(values)}.")
        lark = _TO_LARK[given[0]](values[given[0]])
        checks.integer(f"The number of characters in {given[0]}", len(lark), 0, LONGEST_GRAMMAR)
        object.__setattr__(self, "_lark", lark)  # so a later change to the caller's dict is unseen
        object.__setattr__(self, "_check", schema_check(self.json) if given == ["json"] else None)


def lark_of(params: StructuredOutputsParams) -> str:
    return vars(params)["_lark"]


def check_of(params: StructuredOutputsParams) -> Check | None:
    """What a whole answer must pass, beyond its grammar."""
    return vars(params)["_check"]


def checked_grammar(lark: str, check: Check | None) -> StructuredOutputsParams:
    """`check` is given an answer's whole text when it would end with "stop"."""
    params = StructuredOutputsParams(grammar=lark)
    object.__setattr__(params, "_check", check)
    return params


def with_response_format(response_format: Any, structured_outputs: Any) -> Any:
    """The `structured_outputs` of a request that may have OpenAI's `response_format` instead."""
    match response_format:
        case None | {"type": "text"}:
            return structured_outputs
        case _ if structured_outputs is not None:
            raise ValueError("Give response_format or structured_outputs, not both.")
        case {"type": "json_object", "schema": Mapping() as schema}:  # llama.cpp's form
            return StructuredOutputsParams(json=schema)
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return StructuredOutputsParams(json=schema)
    expected = 'of type "text", "json_object", or "json_schema" with a json_schema.schema'
    checks.reject("response_format", expected, response_format)


def literal(text: str) -> str:
    """A Lark expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _from_json_object(value: Any) -> str:
    checks.flag("json_object", value)
    return f"start: {schema_rule({'type': 'object'})}"


def _from_regex(regex: Any) -> str:
    from llguidance import regex_to_lark

    return f"start: /{regex_to_lark(_text('regex', regex), use_ascii='')}/"


def _from_choice(choices: Any) -> str:
    if not isinstance(choices, list | tuple) or not choices:
        checks.reject("choice", "a non-empty list of strings", choices)
    # As one terminal, which costs the same however many choices there are.
    return f"start: CHOICE\nCHOICE: {' | '.join(literal(_text('A choice', c)) for c in choices)}"


def _from_grammar(grammar: Any) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if not re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", _text("grammar", grammar)):
        return grammar
    checks.integer("The number of characters in a GBNF grammar", len(grammar), 0, LONGEST_GBNF)
    with checks.explain_failure("The grammar is not valid GBNF"):
        return gbnf_to_lark(grammar)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value or value.encode(errors="replace").decode() != value:
        checks.reject(name, "a non-empty string of valid Unicode", value)
    return value


_TO_LARK = {
    "json": lambda schema: f"start: {schema_rule(schema)}",
    "json_object": _from_json_object,
    "regex": _from_regex,
    "choice": _from_choice,
    "grammar": _from_grammar,
}
