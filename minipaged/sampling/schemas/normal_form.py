"""A schema of any draft becomes one of draft 2020-12, with only the keywords that constrain.

People mix drafts, so every keyword counts whatever `$schema` says. Each `$ref` then names an entry
of the root's `$defs`, so nothing that reads the result has anything to fetch.
"""

import re
from collections import deque
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from minipaged.sampling.schemas.patterns import portable

Schema = Any  # a dict, True or False

REFERENCE_PREFIX = "#/$defs/"

_HOLD_A_SCHEMA = {
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("items", "unevaluatedItems", "contains", "not", "if", "then", "else"),
}
_HOLD_A_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLD_A_MAP = {"properties", "patternProperties", "dependentSchemas"}
_HOLD_A_VALUE = {
    *("type", "const", "enum", "format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "dependentRequired", "minProperties", "maxProperties"),
}
_KEYED_BY_NAME = {*_HOLD_A_MAP, "dependencies", "$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples"}
_ONLY_IN_DRAFT_3 = {"extends", "disallow", "divisibleBy"}


def normal_form(root: dict[str, Any]) -> dict[str, Any]:
    reader = _Reader(root)
    schema, definitions = reader.read(root), {}
    while reader.unread:  # a loop, since a chain of references may be long
        name, target = reader.unread.popleft()
        definitions[name] = reader.read(target)
    return schema | {"$defs": definitions}


class _Reader:
    def __init__(self, root: dict[str, Any]) -> None:
        self.unread: deque[tuple[str, Schema]] = deque()
        self._root, self._draft = root, str(root.get("$schema"))
        is_old = re.search("draft-0[34]", self._draft) or isinstance(root.get("id"), str)
        self._id_keyword = "id" if is_old and "$id" not in root else "$id"
        self._by_address: dict[tuple[str, str], Schema] = {}  # by URI and anchor
        self._bases: dict[int, str] = {}  # what each schema's references are relative to
        self._names: dict[int, str] = {}  # in `$defs`
        self._dynamic_anchors: list[Any] = []
        self._index(root, "")

    def _index(self, node: Any, base: str, is_keyed_by_name: bool = False) -> None:
        """A reference may point anywhere, such as into OpenAPI's `components`."""
        if isinstance(node, list):
            for each in node:
                self._index(each, base)
        if not isinstance(node, dict):
            return
        own_id = node.get(self._id_keyword)
        if "$ref" in node and node is not self._root and "draft-0" in self._draft:
            own_id = None  # up to draft 7, it does not move the reference beside it
        base, anchor = _address(own_id, base) if isinstance(own_id, str) else (base, "")
        self._bases[id(node)] = base
        for name in ("", anchor, node.get("$anchor"), node.get("$dynamicAnchor")):
            if isinstance(name, str):
                self._by_address.setdefault((base, name), node)  # the outermost comes first
        for key, value in node.items():
            if key in ("$dynamicAnchor", "$recursiveAnchor") and not is_keyed_by_name:
                self._dynamic_anchors.append(value)
            elif is_keyed_by_name or key not in _DATA:
                self._index(value, base, key in _KEYED_BY_NAME and not is_keyed_by_name)

    def read(self, schema: Any) -> Schema:
        """What is malformed stays so, and the validator says what is wrong with it."""
        if not isinstance(schema, dict):
            return schema
        result: dict[str, Any] = {}
        for keyword, value in _in_new_words(schema).items():
            if keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
                if "$ref" in result or (keyword != "$ref" and self._has_rival_anchors()):
                    raise ValueError(f"The schema's {keyword} cannot be enforced. Use one $ref.")
                result["$ref"] = self._reference(value, self._bases.get(id(schema), ""))
            elif keyword in _HOLD_A_LIST and isinstance(value, list):
                result[keyword] = list(map(self.read, value))
            elif keyword in _HOLD_A_MAP and isinstance(value, dict):
                spell = portable if keyword == "patternProperties" else str
                result[keyword] = {spell(key): self.read(inner) for key, inner in value.items()}
            elif keyword in _HOLD_A_SCHEMA:
                result[keyword] = self.read(value)
            elif keyword == "pattern" and isinstance(value, str):
                result[keyword] = portable(value)
            elif keyword in _HOLD_A_VALUE | _HOLD_A_LIST | _HOLD_A_MAP:
                result[keyword] = value
            elif keyword in _ONLY_IN_DRAFT_3 and "draft-03" in self._draft:
                raise ValueError(
                    f"The schema's {keyword} cannot be enforced. Use draft 4 or later."
                )
        return result

    def _has_rival_anchors(self) -> bool:
        """Only then can a dynamic reference mean another schema than a plain one would."""
        return len(set(map(str, self._dynamic_anchors))) < len(self._dynamic_anchors)

    def _reference(self, reference: Any, base: str) -> str:
        target = self._find(reference, base) if isinstance(reference, str) else None
        if target is None and str(reference).startswith("#"):
            # Authors often give a part an id, without meaning to move its references.
            target = self._find(reference, self._bases[id(self._root)])
        if not isinstance(target, dict | bool):
            raise ValueError(
                f"The schema's $ref {str(reference)[:200]!r} points to nothing in the schema. "
                "Other files are never fetched: copy what it needs into $defs."
            )
        if id(target) not in self._names:
            last_word = re.findall("[A-Za-z0-9]+", "root " + reference)[-1][:40]  # for errors
            self._names[id(target)] = f"{last_word}_{len(self._names)}"
            self.unread.append((self._names[id(target)], target))
        return REFERENCE_PREFIX + self._names[id(target)]

    def _find(self, reference: str, base: str) -> Any:
        uri, fragment = _address(reference, base)
        if not fragment.startswith("/"):
            return self._by_address.get((uri, fragment))
        node = self._by_address.get((uri, ""))
        for step in fragment.split("/")[1:]:  # a JSON pointer
            if isinstance(node, list):
                node = {str(index): each for index, each in enumerate(node)}
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node


def _address(reference: str, base: str) -> tuple[str, str]:
    uri, fragment = urldefrag(reference)
    return urljoin(base, uri) if uri else base, unquote(fragment)


def _in_new_words(old: dict[str, Any]) -> dict[str, Any]:
    new = {key: value for key, value in old.items() if value is not None or key == "const"}
    for exclusive, bound in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")]:
        if isinstance(new.get(exclusive), bool) and new.pop(exclusive) and bound in new:
            new[exclusive] = new.pop(bound)
    if isinstance(new.get("items"), list):  # a tuple
        if prefix := new.pop("items"):
            new["prefixItems"] = prefix
        if "additionalItems" in new:
            new["items"] = new["additionalItems"]
    for keyword in ("allOf", "prefixItems"):  # harmless if empty, but the validator refuses it
        if new.get(keyword) == []:
            del new[keyword]
    if isinstance(new.get("dependencies"), dict):
        for name, needed in new["dependencies"].items():
            needed = [needed] if isinstance(needed, str) else needed
            keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
            new[keyword] = new.get(keyword, {}) | {name: needed}

    if isinstance(new.get("required"), bool):  # it speaks to the schema around this one
        del new["required"]
    if (implied := _implied_keys(new)) and isinstance(new.get("required", []), list):
        new["required"] = new.get("required", []) + implied
    for keyword in ("required", "type"):  # a repeat is harmless, but the validator refuses it
        if isinstance(new.get(keyword), list):
            new[keyword] = list({repr(each): each for each in new[keyword]}.values())
    return new


def _implied_keys(schema: dict[str, Any]) -> list[str]:
    """Those that are required without being in `required`."""
    keys = []
    match schema:  # OpenAPI's tag. Pydantic cannot read an object without it, default or not.
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": _}:
            keys.append(tag)
    if isinstance(schema.get("properties"), dict):  # draft 3 marks the property itself
        for key, inner in schema["properties"].items():
            if isinstance(inner, dict) and inner.get("required") is True:
                keys.append(key)
    return keys
