"""The JSON types that a tool's schema allows for each argument, for formats that write no types."""

from typing import Any

_TYPE_OF = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def argument_types(schema: dict[str, Any]) -> dict[str, list[str]]:
    types: dict[str, list[str]] = {}
    for branch in _branches(schema, schema):
        properties = branch.get("properties")
        for name, inner in properties.items() if isinstance(properties, dict) else ():
            for each in _branches(inner, schema):
                types.setdefault(name, []).extend(_own_types(each))
    return types


def _branches(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema, and those that it refers to or combines, as pydantic's do."""
    found, waiting = {}, [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict) and id(each) not in found:  # references may form a circle
            found[id(each)] = each
            waiting.append(_follow(each.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _as_list(each.get(keyword))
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
    types = [*_as_list(schema.get("type")), *(_TYPE_OF.get(type(value)) for value in values)]
    if schema.get("nullable"):  # how Transformers describes a Python function's `| None`
        types.append("null")
    return [each for each in types if isinstance(each, str)]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
