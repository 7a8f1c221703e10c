"""Checking a whole answer, with the jsonschema-rs library."""

import functools
import json
import math
import reprlib
from collections import Counter
from decimal import Decimal
from typing import Any

from minipaged.sampling.schemas.normal_form import normal_form

# At its own limit the library would say that a pattern does not match, which `not` would accept.
# The worker's time limit comes first.
BACKTRACK_LIMIT = 2**62


def validate(schema: str, answer: str) -> None:
    """Numbers must pass as exact decimals, and also as the floats that most programs will read."""
    readings: dict[str, Any] = {"": Decimal, " once its numbers are floats": _nearest_float}
    for how, read_number in readings.items():
        try:
            value = json.loads(
                answer,
                parse_float=read_number,
                parse_constant=_refuse_constant,
                object_pairs_hook=_without_repeats,
            )
        except ArithmeticError:
            raise ValueError("The answer holds a number whose exponent is too large.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The answer is not valid JSON: {error}.") from None
        if not (validator := validator_for(schema)).is_valid(value):  # quicker than finding errors
            error_found = next(validator.iter_errors(value))
            raise ValueError(f"The answer breaks its schema{how}: {_describe(error_found)}")


@functools.lru_cache(64)
def validator_for(schema: str) -> Any:
    import jsonschema_rs

    try:
        return jsonschema_rs.Draft202012Validator(
            normal_form(json.loads(schema, parse_float=Decimal)),
            validate_formats=True,
            pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=BACKTRACK_LIMIT),
            offline=True,
        )
    except jsonschema_rs.ValidationError as error:
        raise ValueError(f"The schema is not valid: {_describe(error)}") from None


def _describe(error: Any) -> str:
    where = "/".join(map(str, error.instance_path))
    message = error.message
    if len(message) > 300:  # it begins with the value, and ends with the rule
        message = f"{message[:150]} ... {message[-150:]}"
    return f"at /{where[:200]}, {message}." if where else f"{message}."


def _nearest_float(text: str) -> float | Decimal:
    return float(text) if math.isfinite(float(text)) else Decimal(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which value a repeated key has, and all of them lose one."""
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object repeats the key {reprlib.repr(key)}")
    return result


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")
