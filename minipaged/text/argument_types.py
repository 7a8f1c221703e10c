"""The JSON types that a tool's schema allows for each argument, for formats that write no types."""

from typing import Any

MOST_BRANCHES = 64  # enough to see every type, and a bound on the time
_TYPE_OF = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class ArgumentTypes:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._root, self._objects = schema, _branches(schema, schema)

    def names(self) -> set[str]:
        return {name for each in self._objects for name in _properties(each)}

    def of(self, name: str) -> list[str]:
        schemas = [_properties(o).get(name, o.get("additionalProperties")) for o in self._objects]
        branches = _branches({"anyOf": schemas}, self._root)
        return [kind for each in branches for kind in _own_types(each)]


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and those that it refers to or combines, as pydantic's do."""
    found: dict[int, dict[str, Any]] = {}
    waiting = [schema]
    while waiting and len(found) < MOST_BRANCHES:
        each = waiting.pop()
        if isinstance(each, dict) and id(each) not in found:  # references may form a circle
            found[id(each)] = each
            waiting.append(_follow(each.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _as_list(each.get(keyword))[:MOST_BRANCHES]
    return list(found.values())


def _follow(reference: Any, root: dict[str, Any]) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _own_types(schema: dict[str, Any]) -> list[str]:
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    values = values[:MOST_BRANCHES]
    types = [*_as_list(schema.get("type")), *(_TYPE_OF.get(type(value)) for value in values)]
    if not types:
        types = [
            kind for key, kind in [("properties", "object"), ("items", "array")] if key in schema
        ]
    if schema.get("nullable"):  # how Transformers describes a Python function's `| None`
        types.append("null")
    return [each for each in types if isinstance(each, str)]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
