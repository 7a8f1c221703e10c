"""A JSON schema as a rule of llguidance's grammar language.

llguidance refuses most of the keywords that it cannot enforce, by name. This file refuses the few
cases that it would accept and then get wrong.
"""

import json
import re
from typing import Any, NoReturn

from minipaged import checks

LONGEST_SCHEMA = 500_000  # characters
DEEPEST_SCHEMA = 64  # levels of objects and arrays
EXACT_INTEGERS = 2**53  # llguidance reads numbers as float64

# Enough to indent. With no bound, a model can write newlines until its tokens run out.
WHITESPACE = r"[ \t]{1,2}|\r?\n[ \t]{0,32}"
# With \u, an extra key could spell a listed one, as "\u0061" spells "a", and replace its value.
ESCAPES_WITHOUT_U = 'nrbtf\\"'

_CONTROL_CHARACTER = re.compile(r"\\u00[01]|\x7f")
_KEYED_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("default", "examples")
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def schema_rule(schema: Any) -> str:
    """`schema` is a dict, its JSON text, or a pydantic class."""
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
    options = {"whitespace_pattern": WHITESPACE}
    if not _CONTROL_CHARACTER.search(json.dumps(schema, ensure_ascii=False)):  # which needs \u
        options["json_allowed_escapes"] = ESCAPES_WITHOUT_U
    return f"%json {json.dumps(_enforceable(schema) | {'x-guidance': options})}"


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in level for inner in _values(each)]
    return depth


def _enforceable(schema: Any) -> Any:
    """A copy that allows nothing which the schema forbids."""
    if isinstance(schema, list):
        return list(map(_enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for keyword, value in schema.items():
        if keyword == "x-guidance":
            _refuse(keyword, "its options could turn other keywords off")
        elif keyword == "$schema" or (keyword == "uniqueItems" and value is False):
            continue  # under an old draft's name, newer keywords would be ignored
        elif keyword in _KEYED_BY_NAME and isinstance(value, dict):
            value = {name: _enforceable(inner) for name, inner in value.items()}
        elif keyword in ("const", "enum", "multipleOf"):
            _require_exact(keyword, value)
        elif keyword in _LOWER_BOUNDS + _UPPER_BOUNDS and isinstance(value, int | float):
            # Bounds such as int64's are common. Narrowing one allows nothing new.
            is_lower = keyword in _LOWER_BOUNDS
            value = max(value, -EXACT_INTEGERS) if is_lower else min(value, EXACT_INTEGERS)
            _require_exact(keyword, value)
        elif keyword == "minProperties" and isinstance(value, int):
            required = schema.get("required")
            if value > 1 + len(set(map(str, required)) if isinstance(required, list) else ()):
                _refuse(keyword, "keys beyond the required ones could repeat")
        elif keyword not in _ANNOTATIONS:
            value = _enforceable(value)
        copy[keyword] = value
    return copy


def _require_exact(keyword: str, value: Any) -> None:
    if isinstance(value, dict | list):
        for inner in _values(value):
            _require_exact(keyword, inner)
    elif isinstance(value, int | float) and abs(value) > EXACT_INTEGERS:
        _refuse(keyword, "it holds a number beyond 2**53")


def _values(container: dict[str, Any] | list[Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


def _refuse(keyword: str, reason: str) -> NoReturn:
    raise ValueError(f"The schema's {keyword} cannot be enforced: {reason}.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}.")
