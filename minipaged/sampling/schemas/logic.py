"""Reasoning about schemas in normal form: which contradict each other, and a schema's opposite."""

import json
from collections.abc import Iterable
from typing import Any

from minipaged.sampling.schemas.normal_form import REFERENCE_PREFIX, Schema

MOST_STEPS = 200_000  # about a second. They are counted, so a mask is the same on every machine.

ALL_TYPES = ["null", "boolean", "number", "string", "array", "object"]
NOTHING: dict[str, Any] = {"enum": []}  # `False`, as a dict

# For each bound: the type that it applies to, the opposite bound, and the step between the two.
_OPPOSITE_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}
# Keywords whose opposite no mask can express, and the type of the values that may break them.
_TYPE_THAT_BREAKS = {
    "multipleOf": "number",
    **dict.fromkeys(["pattern", "format"], "string"),
    **dict.fromkeys(["items", "prefixItems", "unevaluatedItems"], "array"),
    **dict.fromkeys(["uniqueItems", "contains"], "array"),
    **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], "object"),
    **dict.fromkeys(["patternProperties", "propertyNames"], "object"),
    **dict.fromkeys(["dependentRequired", "dependentSchemas"], "object"),
}


class TooManyStepsError(Exception):
    pass


class Logic:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions, self._steps_left = definitions, MOST_STEPS

    def target(self, reference: str) -> Schema:
        return self._definitions[reference.removeprefix(REFERENCE_PREFIX)]

    def members(self, *schemas: Schema) -> list[dict[str, Any]]:
        """These schemas, and all that their `$ref` and `allOf` bring in, in the author's order."""
        return [member for member, union in self.parts(*schemas) if union is None]

    def parts(self, *schemas: Schema) -> list[tuple[dict[str, Any], str | None]]:
        """Each member with None, and again with each of its unions' keywords.

        A member stands where its `properties` do, as an answer's keys will come in this order.
        """
        parts: list[tuple[dict[str, Any], str | None]] = []
        seen = set()

        def add(schema: Schema) -> None:
            if schema is False:
                parts.append((NOTHING, None))
            if isinstance(schema, bool) or id(schema) in seen:
                return
            seen.add(id(schema))
            if "properties" not in schema:
                parts.append((schema, None))
            for keyword, value in schema.items():
                if keyword == "properties":
                    parts.append((schema, None))
                elif keyword in ("anyOf", "oneOf"):
                    parts.append((schema, keyword))
                elif keyword == "$ref":
                    add(self.target(value))
                elif keyword == "allOf":
                    for each in value:
                        add(each)

        for schema in schemas:
            add(schema)
        self._spend(1 + len(parts))
        return parts

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise TooManyStepsError

    def values(self, *schemas: Schema) -> dict[str, Any] | None:
        """The only values that they may allow, by their JSON text. None if there is no list."""
        members, found = self.members(*schemas), None
        for member in members:
            for listed in _listed_values(member):
                self._spend(len(listed))
                texts = _by_text(listed)
                found = texts if found is None else {t: v for t, v in found.items() if t in texts}
        if found is None:
            return None
        banned = [_by_text(each["not"]["enum"]) for each in members if is_other_than(each)]
        return {
            text: value
            for text, value in found.items()
            if all(_has_type(value, each) for each in members)
            and not any(text in each for each in banned)
        }

    def may_all_hold(self, *schemas: Schema, depth: int = 3) -> bool:
        """False only if no value satisfies them all. It looks at types, values and keys."""
        if (values := self.values(*schemas)) is not None:
            return bool(values)
        members = self.members(*schemas)
        types = types_of(members)
        if types != {"object"} or depth == 0:
            return bool(types)
        return all(
            self.may_all_hold(*(schema_of_key(each, key) for each in members), depth=depth - 1)
            for key in required_keys(members)
        )

    def tag_of(self, branches: list[Schema]) -> str | None:
        """A property whose value says which branch an object belongs to, as pydantic's tags do.

        Every answer will have it. So if it is optional, it must leave the model nothing to invent.
        """
        kinds = [each for each in map(self.members, branches) if "object" in types_of(each)]
        for key in listed_keys(kinds[0]) if len(kinds) > 1 else ():
            tags = [self.values(*(schema_of_key(each, key) for each in kind)) for kind in kinds]
            texts = [text for each in tags for text in each or ()]
            is_required = all(key in required_keys(kind) for kind in kinds)
            is_constant = len(texts) == len(kinds)
            if all(tags) and len(set(texts)) == len(texts) and (is_required or is_constant):
                return key
        return None

    def opposites(self, schema: Schema, depth: int = 2) -> list[Schema]:
        """Whatever breaks the schema satisfies one of these. Some may satisfy the schema too."""
        members = self.members(schema)
        if (values := self.values(schema)) is not None and all(map(_only_lists, members)):
            return [{"not": {"enum": list(values.values())}}]
        if depth < 0:
            return [True]
        return [
            opposite
            for member in members
            for keyword in member
            for opposite in self._opposites_of_keyword(member, keyword, depth)
        ]

    def _opposites_of_keyword(self, schema: Schema, keyword: str, depth: int) -> list[Schema]:
        value = schema[keyword]
        match keyword:
            case "type":
                others = [name for name in ALL_TYPES if name not in _type_names(schema)]
                return [{"type": others}] if others else []
            case "const" | "enum":
                return [{"not": {"enum": [value] if keyword == "const" else value}}]
            case "required":
                return [{"type": "object", "properties": {key: False}} for key in value]
            case "properties":
                wrong = {key: any_of(self.opposites(value[key], depth - 1)) for key in value}
                return [
                    {"type": "object", "properties": {key: inner}, "required": [key]}
                    for key, inner in wrong.items()
                    if inner is not False
                ]
            case "anyOf":
                return [all_of(any_of(self.opposites(each, depth - 1)) for each in value)]
            case "not":
                return [value]
            case "oneOf" | "if":
                return [True]
        if keyword in _OPPOSITE_BOUNDS:
            kind, opposite, step = _OPPOSITE_BOUNDS[keyword]
            return [] if step < 0 and value == 0 else [{"type": kind, opposite: value + step}]
        return [{"type": _TYPE_THAT_BREAKS[keyword]}] if keyword in _TYPE_THAT_BREAKS else []


def all_of(schemas: Iterable[Schema]) -> Schema:
    parts = [each for each in schemas if each is not True and each != {}]
    if any(each is False for each in parts):
        return False
    return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True


def any_of(schemas: Iterable[Schema]) -> Schema:
    options = [each for each in schemas if each is not False]
    if any(each is True or each == {} for each in options):
        return True
    return {"anyOf": options} if len(options) > 1 else options[0] if options else False


def types_of(members: list[dict[str, Any]]) -> set[str]:
    """Here an integer is just a number."""
    types = set(ALL_TYPES)
    for member in members:
        types &= {"number" if name == "integer" else name for name in _type_names(member)}
    return types


def _type_names(member: dict[str, Any]) -> list[str]:
    names = member.get("type", ALL_TYPES)
    return [names] if isinstance(names, str) else names


def _has_type(value: Any, member: dict[str, Any]) -> bool:
    is_integer = type_of(value) == "number" and value % 1 == 0
    return type_of(value) in _type_names(member) or (
        is_integer and "integer" in _type_names(member)
    )


def type_of(value: Any) -> str:
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "number")


def required_keys(members: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for each in members for key in each.get("required", ())))


def listed_keys(members: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for each in members for key in each.get("properties", ())))


def schema_of_key(member: dict[str, Any], key: str) -> Schema:
    if key in member.get("properties", ()):
        return member["properties"][key]
    return True if "patternProperties" in member else member.get("additionalProperties", True)


def is_other_than(member: dict[str, Any]) -> bool:
    """Whether it has a `not` that only lists values."""
    return isinstance(member.get("not"), dict) and member["not"].keys() == {"enum"}


def _only_lists(member: dict[str, Any]) -> bool:
    return member.keys() <= {"$ref", "allOf", "type", "const", "enum"}


def _listed_values(member: dict[str, Any]) -> list[list[Any]]:
    lists = [[member["const"]]] if "const" in member else []
    lists += [[False, True]] if member.get("type") == "boolean" else []
    return [*lists, member["enum"]] if "enum" in member else lists


def _by_text(values: list[Any]) -> dict[str, Any]:
    """JSON's equality is not Python's: 1 equals 1.0, but not true."""
    as_floats = json.loads(json.dumps(values), parse_int=float)
    return {json.dumps(each, sort_keys=True): v for each, v in zip(as_floats, values, strict=True)}
