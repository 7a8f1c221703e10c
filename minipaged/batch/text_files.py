"""Checking a user's text file, whichever editor wrote it."""

import json
from contextlib import suppress
from pathlib import Path

_PIECE = 2**16
# How files begin that no choice of encoding would help.
_NOT_TEXT = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh91AY": "compressed with bzip2. Unpack it first",
    b"PK\x03\x04": "a zip archive, as .xlsx and .docx files are. Save it as CSV or plain text",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or plain text",
    b"PAR1\x15": "a Parquet file. Export it as CSV or JSON Lines",
    b"%PDF-": "a PDF. Save it as plain text",
    b"{\\rtf": "rich text. Save it as plain text",
}


def check_text(path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> str:
    """The file's encoding. Raises unless the whole file can be decoded."""
    if not path.is_file():
        kind = "regular file" if path.exists() else "file"
        raise ValueError(f"{path} is not a {kind}.")
    with path.open("rb") as binary:
        start = binary.read(8)
    for signature, problem in _NOT_TEXT.items():
        if start.startswith(signature):
            raise ValueError(f"{path} is {problem}.")
    encoding = encoding or json.detect_encoding(start)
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
    return encoding


def _first_bad_line(path: Path, encoding: str) -> str:
    number = 1
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as file:
        while piece := file.readline(_PIECE):
            if "\0" in piece or "\N{REPLACEMENT CHARACTER}" in piece:
                return f" (see line {number})"
            if piece.endswith("\n"):
                number += 1
    return ""
