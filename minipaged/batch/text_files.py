"""Opening a user's text file, whichever editor wrote it."""

import codecs
from contextlib import suppress
from pathlib import Path
from typing import TextIO

_MARKS = {  # UTF-32's begin with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_PIECE = 2**16


def open_text(path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> TextIO:
    """Every kind of line ending reads as a newline. Raises unless the whole file can be decoded."""
    if not path.is_file():
        raise ValueError(f"{path} is not a {'regular ' * path.exists()}file.")
    encoding = encoding or _guess_encoding(path)
    try:
        with path.open(encoding=encoding) as file:
            while piece := file.read(_PIECE):
                if "\0" in piece:
                    raise UnicodeError
    except LookupError:
        raise ValueError(f"There is no text encoding called {encoding!r}.") from None
    except UnicodeError:
        where = _first_bad_line(path, encoding)
        raise ValueError(f"{path} is not {encoding} text{where}. {advice}") from None
    return path.open(encoding=encoding)


def _guess_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_PIECE)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # In UTF-16 without a mark, every other byte of ASCII text is 0.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if len(start) % 2 == 0 and 8 * max(even, odd) > len(start):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _first_bad_line(path: Path, encoding: str) -> str:
    number = 1
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as file:
        while piece := file.readline(_PIECE):
            if "\0" in piece or "\N{REPLACEMENT CHARACTER}" in piece:
                return f" (see line {number})"
            number += piece.endswith("\n")
    return ""
