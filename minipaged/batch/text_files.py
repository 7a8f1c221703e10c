"""Opening a user's text file, whichever editor wrote it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TextIO

_PIECE = 2**16


def open_text(path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> TextIO:
    """Every kind of line ending reads as a newline. Raises unless the whole file can be decoded."""
    if not path.is_file():
        raise ValueError(f"{path} is not a {'regular ' * path.exists()}file.")
    with path.open("rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))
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


def _first_bad_line(path: Path, encoding: str) -> str:
    number = 1
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as file:
        while piece := file.readline(_PIECE):
            if "\0" in piece or "\N{REPLACEMENT CHARACTER}" in piece:
                return f" (see line {number})"
            number += piece.endswith("\n")
    return ""
