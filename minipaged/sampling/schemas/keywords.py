"""What a mask can do for the keywords of each type. The results are schemas for llguidance."""

import functools
import itertools
import json
import math
from typing import Any

from minipaged.sampling.schemas import patterns
from minipaged.sampling.schemas.logic import (
    ALL_TYPES,
    all_of,
    any_of,
    listed_keys,
    required_keys,
    type_of,
)
from minipaged.sampling.schemas.normal_form import Schema

EXACT_INTEGERS = 2**53  # llguidance reads numbers as float64
LARGEST_COUNT = 1_000_000  # no answer is longer, so a higher `maxLength` need not be enforced
MOST_KEY_SETS = 128  # alternatives that stand for a `minProperties` or `maxProperties`
MOST_ARRAYS = 400  # those for a `uniqueItems`: every order of up to five values

_NOT_29_FEBRUARY = r"\d{4}-(?:0[13-9]|1\d|02-(?:[01]|2[0-8]))"
_LEAP_YEAR = r"\d\d(?:0[48]|[2468][048]|[13579][26])-|(?:[02468][048]|[13579][26])00-"
_REAL_DATE = [f"^(?:{_NOT_29_FEBRUARY}|{_LEAP_YEAR})", "^0{0,3}[1-9]"]  # there was no year 0
_NO_LEAP_SECOND = r"^[^:]*:\d\d:[0-5]"
_URI_TEXT = r"(?:[\w.~!$&'()*+,;=:@/?\[\]-]|%[0-9A-Fa-f]{2})*"
_SCHEME_BEFORE_COLON = "^(?:[A-Za-z][A-Za-z0-9+.-]*:|[^:/?#]*(?:[/?#]|$))"
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-%s[0-9a-fA-F]{3}-%s[0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_LLGUIDANCE_FORMATS = {
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}
# What a format needs beyond the shape that llguidance knows.
FORMAT_PATTERNS = {
    "date": _REAL_DATE,
    "date-time": [*_REAL_DATE, _NO_LEAP_SECOND],
    "email": [r"^[^@]{1,64}@(?:[^.]{1,63}\.)*[^.]{1,63}$"],
    "time": [_NO_LEAP_SECOND],
    "uuid": [_UUID % ("[0-9a-fA-F]", "[0-9a-fA-F]")],  # for keys, which take only a pattern
    **{f"uuid{version}": [_UUID % (version, "[89abAB]")] for version in range(1, 9)},  # pydantic's
    "uri-reference": [rf"^{_URI_TEXT}(?:#{_URI_TEXT})?$", _SCHEME_BEFORE_COLON],
    "iri": [r"^[A-Za-z][A-Za-z0-9+.-]*:[^\s<>\\^`{|}\x22]*$"],
    "iri-reference": [r"^[^\s<>\\^`{|}\x22]*$", _SCHEME_BEFORE_COLON],
    "json-pointer": [f"^{_POINTER}$"],
    "relative-json-pointer": [f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$"],
}


def compiles(schema: Schema) -> bool:
    """Whether llguidance takes this small schema, even if only to find that nothing fits it."""
    return _compiles(json.dumps(schema))


@functools.lru_cache(1024)
def _compiles(schema: str) -> bool:
    from llguidance import LLMatcher

    error = LLMatcher.validate_grammar(f"start: %json {schema}")
    return not error or "Unsatisfiable" in error


def _those_that_compile(kind: str, pieces: list[Schema]) -> list[Schema]:
    kept: list[Schema] = []
    for piece in pieces:
        if compiles(all_of([{"type": kind}, *kept, piece])):
            kept.append(piece)
    return kept


def for_strings(schema: dict[str, Any]) -> list[Schema]:
    """An unknown format is only a note, as the standard says."""
    name, lengths = schema.get("format"), counts(schema, "minLength", "maxLength")
    pieces: list[Schema] = []
    if "pattern" in schema:
        pieces += [{"pattern": each} for each in patterns.for_masks(schema["pattern"])]
    pieces += [{"format": name}] if name in _LLGUIDANCE_FORMATS else []
    pieces += [{"pattern": each} for each in FORMAT_PATTERNS.get(str(name), ())]
    return _those_that_compile("string", [*pieces, lengths]) if pieces else [lengths]


def for_numbers(schema: dict[str, Any]) -> list[Schema]:
    pieces = []
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"):
        if (value := schema.get(keyword)) is None:
            continue
        if abs(value) > EXACT_INTEGERS:
            if (value > 0) != keyword.endswith("aximum"):  # every answer would be as large
                require_exact(keyword, value)
            if abs(value) > 2**63:
                continue
            keyword, value = "maximum" if value > 0 else "minimum", _rounded_outwards(value)
        pieces.append({keyword: value})
    return _those_that_compile("integer" if schema.get("type") == "integer" else "number", pieces)


def _rounded_outwards(bound: float) -> float:
    is_outside = abs(float(bound)) >= abs(bound)
    return float(bound) if is_outside else math.nextafter(bound, math.copysign(math.inf, bound))


def require_exact(keyword: str, value: Any) -> None:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            require_exact(keyword, inner)
    elif isinstance(value, int | float) and abs(value) > EXACT_INTEGERS:
        raise ValueError(
            f"The schema's {keyword} cannot be enforced: it holds a number beyond 2**53."
        )


def counts(schema: dict[str, Any], least: str, most: str) -> dict[str, int]:
    found = {least: int(schema[least])} if least in schema else {}
    return found | ({most: int(schema[most])} if schema.get(most, math.inf) < LARGEST_COUNT else {})


def other_than(values: list[Any]) -> Schema:
    """Listed arrays and objects are left to the check."""
    strings = [each for each in values if type_of(each) == "string"]
    numbers = sorted(each for each in values if type_of(each) == "number")
    constants = [c for c in (None, False, True) if not any(c is each for each in values)]
    options: list[Schema] = [{"type": ["array", "object"]}, *({"const": c} for c in constants)]
    pattern = [{"pattern": patterns.other_than(strings)}] if strings else []
    options.append(all_of([{"type": "string"}, *_those_that_compile("string", pattern)]))
    for low, high in itertools.pairwise([None, *numbers, None]):
        gap = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
        options.append({key: value for key, value in gap.items() if value is not None})
    return any_of(options)


def distinct_arrays(schema: dict[str, Any], values: list[Any]) -> Schema:
    """For `uniqueItems`, where the items are among these values."""
    longest = int(min(schema.get("maxItems", math.inf), len(values)))
    lengths = range(int(schema.get("minItems", 0)), longest + 1)
    arrays = (list(each) for n in lengths for each in itertools.permutations(values, n))
    if len(first := list(itertools.islice(arrays, MOST_ARRAYS + 1))) > MOST_ARRAYS:
        return {"maxItems": longest}
    return any_of([{"type": [name for name in ALL_TYPES if name != "array"]}, {"enum": first}])


def key_sets(members: list[dict[str, Any]]) -> Schema:
    """For `minProperties` and `maxProperties`, which llguidance takes only with no optional key.

    So each alternative says which of the optional keys are present.
    """
    least = int(max(each.get("minProperties", 0) for each in members))
    most = min(each.get("maxProperties", math.inf) for each in members)
    required = required_keys(members)
    optional = [key for key in listed_keys(members) if key not in required]
    is_closed = any(
        each.get("additionalProperties") is False and "patternProperties" not in each
        for each in members
    )
    needed, room = least - len(required), most - len(required)
    limits = counts(
        {"minProperties": least, "maxProperties": most}, "minProperties", "maxProperties"
    )
    has_room = "maxProperties" not in limits or (is_closed and room >= len(optional))
    if needed <= 0 and has_room:
        return True
    if not optional or room < 0:
        return limits

    def subsets(largest: float) -> list[tuple[str, ...]] | None:
        sizes = range(int(min(largest, len(optional))) + 1)
        every = (each for size in sizes for each in itertools.combinations(optional, size))
        found = list(itertools.islice(every, MOST_KEY_SETS + 1))
        return found if len(found) <= MOST_KEY_SETS else None

    def option(present: tuple[str, ...], decided: list[str]) -> dict[str, Any]:
        absent = {key: False for key in decided if key not in present}
        return {"properties": absent, "required": list(present)}

    if not has_room and (sets := subsets(room)):
        return any_of(option(each, optional) | limits for each in sets)
    if needed > 1 and subsets(needed) is None:
        needed, least = 1, len(required) + 1
    if needed <= 0 or (sets := subsets(needed)) is None:
        return True
    # Once enough keys are present, the later ones stay optional.
    return any_of(
        option(each, optional[: optional.index(each[-1])])
        if len(each) == needed
        else option(each, optional) | {"minProperties": least}
        for each in sets
    )
