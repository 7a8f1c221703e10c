"""The input file: which format it has, and its entries."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from minipaged import checks
from minipaged.batch.entry_fields import ALL_FIELDS
from minipaged.batch.json_files import is_document, parse_or_none, read_elements
from minipaged.batch.lines import Line, read_lines
from minipaged.batch.tables import Table
from minipaged.batch.template import Template, refuse_column
from minipaged.batch.text_files import TextFile

logger = logging.getLogger("minipaged")

# Formats of one kind are told apart by what the file holds.
KINDS = {"text": "text", "jsonl": "json", "json": "json", "csv": "table", "tsv": "table"}
SUFFIXES = {f".{name}": kind for name, kind in KINDS.items()} | {".ndjson": "json", ".tab": "table"}
JSON_OPENING = re.compile(r"""\s*(\[\s*\{?|\{)\s*("|$)""")
ENCODING_ADVICE = "Name its encoding, as in --encoding cp1252 or --encoding shift_jis."


class PromptFile:
    """Each reading gives the same entries. `entry` is what one is called: a line, say."""

    def __init__(
        self,
        path: Path,
        encoding: str | None = None,
        format: str | None = None,
        column: str | None = None,
        template: Template | None = None,
        is_settled: bool = False,
    ) -> None:
        """With `is_settled`, stored results show how the file is meant, even if it is unclear."""
        checks.one_of("--format", format or "text", KINDS)
        if column and template:
            raise ValueError("Give --column or --template, which names its own columns.")
        self.path, self.text = path, TextFile(path, encoding, ENCODING_ADVICE)
        has_columns = column or (template and template.columns != ["prompt"])
        by_name = SUFFIXES.get(path.suffix.lower(), "table" if has_columns else "text")
        self.kind, self.entry, self.table = KINDS[format] if format else by_name, "line", None
        if column and self.kind != "table":
            raise ValueError(f"--column is for CSV and TSV. If {path} is one, add --format csv.")
        with self._open() as file:
            start = [line.text for line in islice(read_lines(file), 2)]
            if not start:
                raise ValueError("it holds no prompts.")
            first, second = start[0], start[1] if len(start) > 1 else None
            if self.kind == "table":
                self.entry, self.table = "row", _find_table(file, first, column, template)
                if not is_settled:
                    _require_clear_table(self.table, names_columns=bool(column or template))
                _warn_of_unused_cells(self.table)
            elif self.kind == "json" and is_document(first, second):
                self.entry = "element"
            elif self.kind == "text" and not format and not is_settled:
                self._require_plain_text(file, first, second)
        self.count = self.last_number = 0
        for line in self:
            self.count, self.last_number = self.count + 1, line.number
        if not self.count:
            raise ValueError(f"{path} holds no prompts.")
        if template and not self.table:
            self._require_fields(template)

    def __iter__(self) -> Iterator[Line]:
        with self._open() as file:
            if self.table:
                yield from self.table.read_rows(file)
            else:
                yield from (read_elements if self.entry == "element" else read_lines)(file)

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        with self.text.open() as file:
            try:
                yield file
            except ValueError as error:
                raise ValueError(f"Cannot read {self.path}: {error}") from None

    def _require_fields(self, template: Template) -> None:
        """Some entry must have each. One that lacks any is only a bad entry."""
        known: list[str] = []
        for line in self:
            entry = line.text if self.kind == "text" else parse_or_none(line.text)
            names = ["prompt"] if isinstance(entry, str) else entry
            if isinstance(entry, str | dict):
                known = known or list(names)  # the first entry's, for the message
                known += [name for name in template.columns if name in names and name not in known]
            if set(template.columns) <= set(known):
                return
        template.require_columns(known, str(self.path))

    def _require_plain_text(self, file: TextIO, first: str, second: str | None) -> None:
        """Only the user can say whether JSON or a header is meant as a prompt."""
        named = {SUFFIXES.get(suffix.lower()) for suffix in self.path.suffixes[-2:]}
        if JSON_OPENING.match(first) or "json" in named:
            looks, format = "JSON", "jsonl"
        elif _has_a_header(file, second) or "table" in named or _have_tabs(first, second):
            looks, format = "a table", "csv"
        else:
            return
        raise ValueError(
            f"it looks like {looks}. Add --format {format} to read it so, or --format text to make "
            "each line a prompt as it stands."
        )


def _find_table(
    file: TextIO, first_line: str, column: str | None, template: Template | None
) -> Table:
    columns = {n: n for n in template.columns} if template else {"prompt": column or "prompt"}
    table = Table.find(file, columns)
    if table is None and template:
        refuse_column(
            template.columns[0], f"it has no such column, and begins {first_line[:200]!r}"
        )
    if table is None:
        raise ValueError(
            f"it has no column called {columns['prompt']!r}, and begins {first_line[:100]!r}. Name "
            "the column of prompts with --column, build them from columns with --template, or make "
            "each line a prompt with --format text."
        )
    if table.missing_fields:
        refuse_column(table.missing_fields[0], f"its columns are {table.names[:20]}")
    return table


def _require_clear_table(table: Table, names_columns: bool) -> None:
    """`names_columns` says that the user has chosen them, so the others are only data."""
    if number := table.data_above_header():
        raise ValueError(
            f"row {table.header_row} is its header, but row {number} looks like data. Move the "
            "header to the top, or put a blank row above it if the earlier rows are not prompts."
        )
    if not names_columns:
        _refuse_settings(table.unused_columns)


def _warn_of_unused_cells(table: Table) -> None:
    if titles := [cell[:40] for row in table.above for cell in row if cell.strip()]:
        logger.warning(f"The header is row {table.header_row}. Not used, above it: {titles[:5]}.")
    if table.unused_columns:
        logger.warning(f"These columns are not used: {table.unused_columns[:20]}.")


def _refuse_settings(columns: list[str]) -> None:
    """A JSON entry could set these, so the table's author may expect them to count."""
    for name in columns:
        if re.sub("[ -]", "_", name) in {*ALL_FIELDS, "system", "system_prompt"}:
            raise ValueError(
                f"its column {name!r} looks like a setting, and a table can hold none. Use flags "
                "or JSON Lines for settings. If it is only data, add --column prompt."
            )


def _have_tabs(first_line: str, second_line: str | None) -> bool:
    return first_line.strip().count("\t") == (second_line or "").strip().count("\t") > 0


def _has_a_header(file: TextIO, second_line: str | None) -> bool:
    """A sentence may begin "Prompt, ..." too, so the next line must have as many cells."""
    if (table := Table.find(file, {"prompt": "prompt"}, within=1)) is None or second_line is None:
        return False
    return second_line.count(table.dialect["delimiter"]) >= len(table.names) - 1
