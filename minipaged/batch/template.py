"""`--template`: a prompt with a place for each of a row's cells.

`str.format` would not do: it reaches attributes and indexes, and it trips over JSON.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

# JSON never has {{, and has a quotation mark in any object that is not empty. So it matches none.
BRACES = re.compile(
    r"""
    \{\{ (?P<escaped> [^{}]* ) \}\}
    | (?P<stray> \{\{ )
    | \{ (?P<name> (?!\s*['}]) [^{}"\n]+ ) \}
    """,
    re.VERBOSE,
)
ADVICE = "Write a column as {name}, JSON as it is, and {{name}} for the text {name}."


class Template:
    def __init__(self, text: str) -> None:
        self._parts: list[tuple[str, bool]] = []  # (text, True), or (a column's name, False)
        end = 0
        for match in BRACES.finditer(text):
            self._parts.append((text[end : match.start()], True))
            end = match.end()
            if match["stray"]:
                raise ValueError(f"--template has {text[match.start() :][:30]!r}. {ADVICE}")
            if match["name"]:
                self._parts.append((match["name"].strip(), False))
            else:
                self._parts.append(("{" + match["escaped"] + "}", True))
        self._parts.append((text[end:], True))
        self.columns = list(dict.fromkeys(name for name, is_own in self._parts if not is_own))
        if not self.columns:
            raise ValueError(f"--template names no column, so all prompts would be equal. {ADVICE}")

    def require_columns(self, known: list[str], where: str) -> None:
        if unknown := [name for name in self.columns if name not in known]:
            refuse_column(unknown[0], f"{where} has only {known[:20]}")

    def fill(self, row: Mapping[str, Any]) -> list[tuple[str, bool]]:
        """The prompt in parts, each with whether it is the template's own text."""
        if missing := [name for name in self.columns if name not in row]:
            raise ValueError(f"It has no {missing[0]!r}, which --template names.")
        cells = {name: _as_text(row[name]) for name in self.columns}
        if not "".join(cells.values()).strip():
            raise ValueError("All that --template takes from it is empty.")
        return [(text if is_own else cells[text], is_own) for text, is_own in self._parts]


def refuse_column(name: str, instead: str) -> NoReturn:
    raise ValueError(f"--template names {name!r}, but {instead}. {ADVICE}")


def _as_text(value: Any) -> str:
    if value is None:  # an empty cell, as pandas writes it
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
