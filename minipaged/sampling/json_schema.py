"""A JSON schema becomes two things: a rule for the masks, and a check of the whole answer.

The rule enforces all that a mask can, and the check everything. Both are made by the code in
`schemas/`, which runs in a worker so that no schema can stall or crash this process.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NoReturn

from minipaged import checks
from minipaged.sampling import worker
from minipaged.sampling.cache import TextCache
from minipaged.sampling.schemas import rule, validator
from minipaged.sampling.trial import compile_limit

LONGEST_SCHEMA = 500_000  # characters
DEEPEST_SCHEMA = 64  # levels of objects and arrays
CHECK_SECONDS = 1  # of processor time

Check = Callable[[str], None]  # raises a ValueError that says what is wrong with a text


def schema_rule(schema: Any) -> str:
    """A rule of llguidance's grammars. `schema` is a dict, its JSON text, or a pydantic class."""
    return _rules(_text_of(schema))


def schema_check(schema: Any) -> Check:
    """The rule may allow more than the schema does, so every answer to it needs this check."""
    text = _text_of(schema)
    _rules(text)  # a bad schema is refused now, and not blamed on an answer
    return functools.partial(_check, text)


def _make_rule(schema: str) -> str:
    with compile_limit():
        return worker.run(rule.rule_for, schema)


_rules = TextCache(_make_rule, num_small=512)  # a request may have 256 tools


def _check(schema: str, answer: str) -> None:
    try:
        with worker.time_limit(CHECK_SECONDS):
            worker.run(validator.validate, schema, answer)
    except worker.OutOfTimeError:
        raise ValueError(
            f"The answer could not be checked within {CHECK_SECONDS} s. Simplify the schema's "
            "patterns, or nest fewer of its anyOf, oneOf and allOf."
        ) from None
    except worker.CrashError:
        raise ValueError("The answer could not be checked: the validator crashed.") from None


def _text_of(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    with checks.explain_failure("The schema is not JSON"):
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        schema = json.loads(text.encode(), parse_constant=_refuse_constant)
    checks.integer("The number of characters in a schema", len(text), 0, LONGEST_SCHEMA)
    if not isinstance(schema, dict):
        checks.reject("A schema", "a JSON object", schema)
    if depth_of(schema) > DEEPEST_SCHEMA:
        raise ValueError(f"A schema may be nested at most {DEEPEST_SCHEMA} deep.")
    return text


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in level for inner in _values(each)]
    return depth


def _values(container: dict[str, Any] | list[Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}.")
