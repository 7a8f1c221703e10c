"""Tool calls in Python's notation: `[weather(city="Oslo", days=2), roll()]`, or one to a line.

Models write what Python would refuse: `get-weather(from='A')`, or a newline inside a string. So
each word is swapped for a plain name, and `ast` parses only the punctuation. Nothing is evaluated.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from minipaged.outputs import FunctionCall
from minipaged.text.call_readers import DECODER, PYTHON_CONSTANTS, PYTHON_TAG, Schemas, read_call

QUOTES = {quote: quote for quote in ('"""', "'''", '"', "'")}  # the longest first

# One that never ends takes the rest, so that no text is searched twice.
_STRING = (
    rf"r?(?P<quote>{'|'.join(QUOTES)})"
    r"""(?P<inside>(?:[^\\'"]+|\\.|(?!(?P=quote)).)*)(?P<end>(?P=quote))?"""
)
_BARE = r"""[^][(){},=*'"\s]+"""  # a name, a number or a constant
_WORD = re.compile(rf"(?P<text>{_STRING}|{_BARE})(?(quote)(?P<colon>\s*:)?)|[^\S\n]+", re.DOTALL)
_NAME = re.compile(r"[\w.:/$@-]+")
# Python keeps the backslash of an escape that it does not know, but warns.
_ESCAPE = re.compile(r"""(\\(?![4-7][0-7]{2})[\n\\'"abfnrtvxuUN0-7])|\\""")

_Words = dict[str, re.Match[str]]  # by the name that stands for each


def write_call(name: str, arguments: dict[str, Any]) -> str:
    def literal(value: Any) -> str:
        is_constant = isinstance(value, bool | None)
        return str(value) if is_constant else json.dumps(value, ensure_ascii=False)

    if not all(map(_NAME.fullmatch, arguments)):
        return f"{name}(**{literal(arguments)})"
    keywords = (f"{key}={literal(value)}" for key, value in arguments.items())
    return f"{name}({', '.join(keywords)})"


def read_python(text: str, schemas: Schemas) -> tuple[list[FunctionCall], str]:
    words: _Words = {}

    def stand_in(word: re.Match[str]) -> str:
        if not word["text"]:  # a space, which Python might take for an indent
            return ""
        words[name := f"w{len(words)}"] = word
        return f"{name}:" if word["colon"] else f"{name} "

    try:
        lines = ast.parse(_WORD.sub(stand_in, text.lstrip().removeprefix(PYTHON_TAG))).body
    except (SyntaxError, MemoryError):  # the second is how the parser says "too deep"
        raise ValueError("It is not Python.") from None
    values = [line.value for line in lines if isinstance(line, ast.Expr)]
    if not values or len(values) < len(lines):
        raise ValueError("It is not a call.")
    lists = (each.elts if isinstance(each, ast.List | ast.Tuple) else [each] for each in values)
    return [_call(node, words) for nodes in lists for node in nodes], ""


def _call(node: ast.expr, words: _Words) -> FunctionCall:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
        raise ValueError("It is not a call, or an argument has no name.")
    arguments: dict[str, Any] = {}
    for keyword in node.keywords:
        value = _value(keyword.value, words)
        given = {_name(words[keyword.arg]): value} if keyword.arg else value  # else it follows **
        if not isinstance(given, dict) or any(key in arguments for key in given):
            raise ValueError("An argument has no name, or is repeated.")
        arguments |= given
    return read_call({"name": _name(words[node.func.id]), "arguments": arguments})


def _name(word: re.Match[str]) -> str:
    if not _NAME.fullmatch(word[0]):
        raise ValueError("It is not a name.")
    return word[0]


def _value(node: ast.expr | None, words: _Words) -> Any:
    match node:
        case ast.Name(name):
            return _literal(words[name])
        case ast.List(items) | ast.Tuple(items):
            return [_value(item, words) for item in items]
        case ast.Dict(keys, items):
            names = [_value(key, words) for key in keys]
            if all(isinstance(name, str) for name in names):
                return dict(zip(names, (_value(item, words) for item in items), strict=True))
    raise ValueError("It is not a value that JSON has.")


def _literal(word: re.Match[str]) -> Any:
    """JSON is tried first: a grammar writes it, and Python reads a few of its escapes otherwise."""
    text = word["text"]
    with suppress(ValueError):
        return DECODER.decode(PYTHON_CONSTANTS.get(text, text))
    if not word["quote"]:
        return float(text) if "." in text else int(text, 0)
    if not word["end"]:
        raise ValueError("A string is not closed.")
    if text.startswith("r"):
        return word["inside"]
    escaped = _ESCAPE.sub(lambda escape: escape[1] or r"\\", word["inside"])
    return escaped.encode("latin-1", "backslashreplace").decode("unicode_escape")
