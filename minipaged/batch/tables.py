"""CSV and TSV, as spreadsheets save them."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from minipaged.batch.lines import LONGEST_LINE, BadLine, Line

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # no text file holds it
HEADER_WITHIN = 20  # rows, since a title may stand above it


@dataclass(frozen=True)
class Table:
    names: list[str]  # of the columns, up to the last that has one
    used: dict[str, str]  # for each field of an entry, the name of its column
    above: list[list[str]]  # the rows above the header
    dialect: dict[str, Any]

    @classmethod
    def find(
        cls, file: TextIO, columns: dict[str, str], within: int = HEADER_WITHIN
    ) -> "Table | None":
        """The header is the first row that names the most `columns`. That settles the delimiter."""
        csv.field_size_limit(LONGEST_LINE)
        used = {field: _plain(name) for field, name in columns.items()}
        found = []
        for delimiter in DELIMITERS:
            file.seek(0)
            with suppress(csv.Error):
                rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
                for number, cells in enumerate(islice(rows, within), 1):
                    if count := len(set(used.values()).intersection(map(_plain, cells))):
                        found.append((-count, number, -len(cells), delimiter, cells))
        if not found:
            return None
        _, number, _, delimiter, cells = min(found)
        file.seek(0)
        *above, as_written = islice(csv.reader(file, delimiter=delimiter), number)
        dialect = {
            # In a single column, a comma or a semicolon is text, quoted or not.
            "delimiter": delimiter if len(cells) > 1 else NO_DELIMITER,
            # A prompt's leading space is kept, unless the header has one after each delimiter too.
            "skipinitialspace": len(cells) > 1 and all(c.startswith(" ") for c in as_written[1:]),
        }
        names = list(map(_plain, cells))
        if repeated := [name for name in used.values() if names.count(name) > 1]:
            raise ValueError(f"two columns are called {repeated[0]!r}. Rename one.")
        while not names[-1]:
            names.pop()
        return cls(names, used, above, dialect)

    @property
    def header_row(self) -> int:
        return len(self.above) + 1

    @property
    def missing_fields(self) -> list[str]:
        return [field for field, name in self.used.items() if name not in self.names]

    def data_above_header(self) -> int | None:
        """The number of a row that is more than a title, and that no blank row sets apart."""
        for number, cells in reversed(list(enumerate(self.above, 1))):
            filled = [cell for cell in cells if cell.strip()]
            if not filled:
                break
            if len(filled) >= min(2, len(self.names)) and not filled[0].startswith("sep="):
                return number
        return None

    @property
    def unused_columns(self) -> list[str]:
        used = ("", "id", *self.used.values())
        return [name for name in self.names if name not in used]

    def read_rows(self, file: TextIO) -> Iterator[Line]:
        """Numbered as a spreadsheet shows them."""
        number = 0
        try:
            for number, cells in enumerate(csv.reader(file, strict=True, **self.dialect), 1):
                is_header = list(map(_plain, cells[: len(self.names)])) == self.names
                if number > self.header_row and not is_header and "".join(cells).strip():
                    yield self._read_row(number, cells)
        except csv.Error as error:  # where the later rows begin is unknown, so none can be trusted
            problem = "is too long, or has" if "field limit" in str(error) else "has"
            raise ValueError(
                f"row {number + 1} {problem} a stray quotation mark. A cell that starts with one "
                "must end with one, and those inside it are doubled."
            ) from None

    def _read_row(self, number: int, cells: list[str]) -> Line:
        if "".join(cells[len(self.names) :]).strip():
            delimiter = self.dialect["delimiter"]
            problem = f"It has more cells than the header. Quote any cell that holds {delimiter!r}."
            return BadLine(number, problem)
        row = dict(zip(self.names, cells, strict=False))
        if missing := [name for name in self.used.values() if name not in row]:
            return BadLine(number, f"It ends before the column {missing[0]!r}.")
        fields = {field: row[name] for field, name in self.used.items()}
        if not "".join(fields.values()).strip():
            return BadLine(number, "Its prompt is empty.")
        return Line(number, json.dumps({"id": row.get("id"), **fields}, ensure_ascii=False))


def _plain(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").split()).casefold()
