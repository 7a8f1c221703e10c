"""JSON that is not one value a line: an array, or indented objects."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from minipaged.batch.lines import Line

LONGEST_DOCUMENT = 2**28  # characters; it is read whole
ARRAY = re.compile(r"""\s*\[\s*[\[\]"{]""")
SPACE = re.compile(r"[\s\ufeff]*")


def parse_or_none(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def is_document(first: str, second: str | None) -> bool:
    """Judged by the first two lines, so that a long JSON Lines file is never read whole."""
    if first.strip() == "[":
        return True
    if second is None:
        return bool(ARRAY.match(first))
    if parse_or_none(first) is not None or isinstance(parse_or_none(second), dict):
        return False  # JSON Lines, even if its first line is bad
    return bool(ARRAY.match(first)) or (first.lstrip().startswith("{") and second[0].isspace())


def read_elements(file: TextIO) -> Iterator[Line]:
    text, decoder = file.read(LONGEST_DOCUMENT + 1), json.JSONDecoder()
    if len(text) > LONGEST_DOCUMENT:
        raise ValueError(f"it has over {LONGEST_DOCUMENT:,} characters. Save it as JSON Lines.")
    elements, end = [], 0
    try:
        while (space := SPACE.match(text, end)) and space.end() < len(text):
            value, end = decoder.raw_decode(text, space.end())
            elements += value if isinstance(value, list) else [value]
        for number, element in enumerate(elements, 1):
            yield Line(number, json.dumps(element, ensure_ascii=False))
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"it is not JSON: {error.msg.removesuffix(' at')}, at {where}.") from None
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None
