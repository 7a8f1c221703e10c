"""A schema in normal form becomes one that llguidance can make masks for.

A keyword that llguidance lacks is rewritten in those that it has, if that is cheap, and is
otherwise left to the check. So a mask may allow an answer that the schema forbids.
"""

import enum
import json
import math
from collections import defaultdict, deque
from typing import Any

from minipaged.sampling.schemas import keywords, patterns
from minipaged.sampling.schemas.logic import (
    Logic,
    all_of,
    any_of,
    is_other_than,
    listed_keys,
)
from minipaged.sampling.schemas.normal_form import REFERENCE_PREFIX, Schema

MOST_CASES = 32  # alternatives that stand for one schema's conditions
MOST_RIVALS = 24  # branches of a `oneOf` that are compared in pairs

Member = dict[str, Any]
Members = tuple[Member, ...]
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependentSchemas"}


class Effort(enum.IntEnum):
    """Alternatives multiply, so a large schema may compile only with less."""

    OUTLINE = 0  # of schemas that all apply to a value, only one is enforced
    PLAIN = 1  # all are, but no conditions
    FULL = 2


def relax(root: dict[str, Any], effort: Effort) -> dict[str, Any]:
    relaxer = _Relaxer(Logic(root["$defs"]), effort)
    top = relaxer.relax({keyword: root[keyword] for keyword in root if keyword != "$defs"})
    definitions = {}
    while relaxer.undefined:
        name, schema = relaxer.undefined.popleft()
        definitions[name] = relaxer.expand(schema)
    return {"allOf": [top], "$defs": definitions}


class _Relaxer:
    def __init__(self, logic: Logic, effort: Effort) -> None:
        self.logic, self.effort = logic, effort
        self.undefined: deque[tuple[str, Schema]] = deque()
        self._names: dict[str, str] = {}

    def relax(self, schema: Schema) -> Schema:
        """A schema that combines others gets a definition, so that it may recur inside them."""
        if isinstance(schema, bool) or not schema.keys() & _IN_PLACE:
            return self.expand(schema)
        if schema.keys() == {"anyOf"}:
            return any_of(map(self.relax, schema["anyOf"]))
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = str(len(self._names))
            self.undefined.append((self._names[key], schema))
        return {"$ref": REFERENCE_PREFIX + self._names[key]}

    def expand(self, schema: Schema, known: Members = (), room: int = MOST_CASES) -> Schema:
        """`known` apply to the same value, but are enforced elsewhere. `room` limits the cases.

        What a `$ref` names is copied in, as llguidance cannot combine with one that recurs.
        """
        if not known and isinstance(schema, dict) and schema.keys() == {"$ref"}:
            schema = self.logic.target(schema["$ref"])
            if isinstance(schema, dict) and schema.keys() in ({"$ref"}, {"anyOf"}):
                return self.relax(schema)
        written = self.logic.parts(schema)
        members = [member for member, union in written if union is None]
        unions = [member[union] for member, union in written if union]
        if self.effort is Effort.OUTLINE:
            return self._outline(members, unions)
        members += self._limits_on_keys(members)
        context = (*known, *members)
        parts = list(map(self._own_keywords, _with_each_property_once(members)))
        room //= math.prod(map(len, unions))
        for position, (member, union) in enumerate(written):
            if union:
                branches = member[union] if union == "anyOf" else self._exclusive(member[union])
                options = (self.expand(each, context, max(room, 4)) for each in branches)
                parts.insert(position, any_of(options))
        if self.effort is Effort.FULL:
            parts.append(self._other_values(members))
            parts.append(self._cases(members, context, room))
            parts.append(self._key_counts(members, context))
        return all_of(parts)

    def _outline(self, members: list[Member], unions: list[list[Schema]]) -> Schema:
        fullest = max(members, key=lambda each: len(each.get("properties", ())), default={})
        if unions and "properties" not in fullest:
            return any_of(map(self.relax, unions[0]))
        if "properties" not in fullest:
            fullest = max(members, key=lambda each: len(each.keys() - _IN_PLACE), default={})
        return self._own_keywords(fullest)

    # One schema's own keywords

    def _own_keywords(self, schema: Member) -> Schema:
        own: Member = {k: schema[k] for k in ("type", "const", "enum", "required") if k in schema}
        for keyword in ("const", "enum"):
            keywords.require_exact(keyword, own.get(keyword))
        own |= self._for_objects(schema) | self._for_arrays(schema)
        pieces = keywords.for_strings(schema) + keywords.for_numbers(schema)
        if schema.get("uniqueItems") and "prefixItems" not in schema:
            values = self.logic.values(schema.get("items", True))
            if values is not None and self.effort is Effort.FULL:
                pieces.append(keywords.distinct_arrays(schema, list(values.values())))
        return all_of([own, *pieces])

    def _for_arrays(self, schema: Member) -> Member:
        own: Member = keywords.counts(schema, "minItems", "maxItems")
        if "prefixItems" in schema:
            own["prefixItems"] = list(map(self.relax, schema["prefixItems"]))
        if "items" in schema:
            own["items"] = self.relax(schema["items"])
        elif "unevaluatedItems" in schema and not schema.keys() & {*_IN_PLACE, "contains"}:
            own["items"] = self.relax(schema["unevaluatedItems"])
        if "contains" in schema:
            own["minItems"] = max(own.get("minItems", 0), int(schema.get("minContains", 1)))
        return own

    def _for_objects(self, schema: Member) -> Member:
        own: Member = {}
        if "properties" in schema:
            own["properties"] = {
                key: self.relax(each) for key, each in schema["properties"].items()
            }
        if "additionalProperties" in schema:
            own["additionalProperties"] = self.relax(schema["additionalProperties"])
        elif "unevaluatedProperties" in schema and not schema.keys() & _IN_PLACE:
            own["additionalProperties"] = self.relax(schema["unevaluatedProperties"])
        if schema.get("patternProperties"):
            own |= self._for_key_patterns(schema["patternProperties"], own)
        return own

    def _for_key_patterns(self, schemas: dict[str, Schema], own: Member) -> Member:
        by_pattern: Member = {}
        for pattern, inner in schemas.items():
            options = [self.relax(inner)]
            if not patterns.is_regular(pattern):  # the mask's pattern matches other keys too
                options.append(bool(own.get("properties")) or own.get("additionalProperties", True))
            wider = patterns.for_masks(pattern)[0]
            by_pattern[wider] = any_of([*options, by_pattern.get(wider, False)])
        # llguidance refuses patterns that overlap, so those become one.
        merged = {"|".join(f"(?:{each})" for each in by_pattern): any_of(by_pattern.values())}
        for candidate in (by_pattern, merged):
            keys_only = {"type": "object", "patternProperties": dict.fromkeys(candidate, True)}
            if self.effort is not Effort.OUTLINE and keywords.compiles(keys_only):
                return {"patternProperties": candidate}
        return {"additionalProperties": True}

    def _limits_on_keys(self, members: list[Member]) -> list[Member]:
        """`propertyNames` and `unevaluatedProperties: false`, as closed objects."""
        limits: list[Member] = []
        for member in members:
            if member.get("unevaluatedProperties") is False and member.keys() & _IN_PLACE:
                inside = self._all_in_place(member)
                if all(_evaluates_only_listed_keys(each) for each in inside):
                    limits.append({"properties": dict.fromkeys(listed_keys(inside), True)})
            if "propertyNames" not in member:
                continue
            names = {"allOf": [member["propertyNames"], {"type": "string"}]}
            if (values := self.logic.values(names)) is not None:
                limits.append({"properties": dict.fromkeys(values.values(), True)})
            elif not any("patternProperties" in each for each in members):
                found = filter(None, map(_key_pattern, self.logic.members(names)))
                limits += [{"patternProperties": {each: True}} for each in list(found)[:1]]
        return [each | {"additionalProperties": False} for each in limits]

    def _key_counts(self, members: list[Member], known: Members) -> Schema:
        if not any(each.keys() & {"minProperties", "maxProperties"} for each in members):
            return True
        if set(listed_keys(self._all_in_place(*known))) > set(listed_keys(list(known))):
            return True  # the keys depend on the branch
        return keywords.key_sets(list(known))

    def _all_in_place(self, *schemas: Schema) -> list[Member]:
        """Every schema that may apply to the same value."""
        found, to_do = {}, list(schemas)
        while to_do:
            for member in self.logic.members(to_do.pop(0)):
                if id(member) not in found:
                    found[id(member)] = member
                    to_do += [*member.get("anyOf", ()), *member.get("oneOf", ())]
                    to_do += [member.get(keyword, True) for keyword in ("if", "then", "else")]
                    to_do += member.get("dependentSchemas", {}).values()
        return list(found.values())

    # Alternatives

    def _exclusive(self, branches: list[Schema]) -> list[Schema]:
        """A `oneOf` is an `anyOf` in which each branch rules out the others."""
        if (tag := self.logic.tag_of(branches)) is not None:
            return [{"allOf": [each, {"required": [tag]}]} for each in branches]
        if len(branches) > MOST_RIVALS:
            return branches
        nots = [{"not": each} for each in branches]
        return [{"allOf": [each, *nots[:i], *nots[i + 1 :]]} for i, each in enumerate(branches)]

    def _other_values(self, members: list[Member]) -> Schema:
        """For every `not` that lists values."""
        banned = [value for each in members if is_other_than(each) for value in each["not"]["enum"]]
        if not banned:
            return True
        values = self.logic.values(*members)
        return keywords.other_than(banned) if values is None else {"enum": list(values.values())}

    def _cases(self, members: list[Member], known: Members, room: int) -> Schema:
        """The ways to meet the members' conditions: one option of each, with no contradiction."""
        cases: list[list[Schema]] = [[]]
        for options in (each for member in members for each in self._conditions(member, known)):
            more = [
                [*case, option]
                for case in cases
                for option in options
                if self.logic.may_all_hold(*known, *case, option)
            ]
            if len(more) <= max(room, 1):
                cases = more
        if cases == [[]]:
            return True
        room -= len(cases) // 2  # a case may have conditions too, as in a chain of `else`
        return any_of(self.expand(all_of(case), known, room) for case in cases)

    def _conditions(self, schema: Member, known: Members) -> list[list[Schema]]:
        """Each condition is a list of options, of which one must hold."""
        conditions = []
        needs = [(key, {"required": v}) for key, v in schema.get("dependentRequired", {}).items()]
        for key, needed in [*needs, *schema.get("dependentSchemas", {}).items()]:
            present = {"type": "object", "required": [key]}
            conditions.append([{"properties": {key: False}}, all_of([present, needed])])
        if "if" in schema and schema.keys() & {"then", "else"}:
            opposite = any_of(self.logic.opposites(schema["if"]))
            then, otherwise = schema.get("then", True), schema.get("else", True)
            conditions.append([all_of([schema["if"], then]), all_of([opposite, otherwise])])
        forbidden = False if is_other_than(schema) else schema.get("not", False)
        if forbidden is not False and self.logic.may_all_hold(*known, forbidden):
            conditions.append(self.logic.opposites(forbidden))
        return conditions


def _with_each_property_once(members: list[Member]) -> list[Member]:
    """The first member that lists a property gets all that the others say about it.

    llguidance could combine them, but only after each had been multiplied out.
    """
    said = defaultdict(list)
    for member in members:
        for key, schema in member.get("properties", {}).items():
            said[key].append(schema)
    return [
        each | {"properties": {key: all_of(said.pop(key, ())) for key in each["properties"]}}
        if "properties" in each
        else each
        for each in members
    ]


def _evaluates_only_listed_keys(schema: Member) -> bool:
    others = [schema.get(key, False) for key in ("additionalProperties", "unevaluatedProperties")]
    return "patternProperties" not in schema and all(each is False for each in others)


def _key_pattern(names: Member) -> str | None:
    if "pattern" in names:
        return names["pattern"]
    if str(names.get("format")).startswith("uuid"):
        return keywords.FORMAT_PATTERNS.get(names["format"], [None])[0]
    if lengths := keywords.counts(names, "minLength", "maxLength"):
        return rf"^[\s\S]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$"
    return None
