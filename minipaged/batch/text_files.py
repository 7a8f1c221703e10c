"""Reading a user's text file, whichever editor wrote it."""

import json
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TextIO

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


class TextFile:
    """A copy of a file as it is now, which no later save can change. All of it can be decoded."""

    def __init__(
        self, path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8."
    ) -> None:
        if not path.is_file():
            kind = "regular file" if path.exists() else "file"
            raise ValueError(f"{path} is not a {kind}.")
        self.path, self._version = path, _version(path)
        # It has no name, so even a kill leaves nothing behind.
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        with path.open("rb") as original:
            start = original.read(8)
            for signature, problem in _NOT_TEXT.items():
                if start.startswith(signature):
                    raise ValueError(f"{path} is {problem}.")
            original.seek(0)
            shutil.copyfileobj(original, self._copy, _PIECE)
        self._copy.flush()
        if self.has_changed():
            raise ValueError(f"{path} is being written. Run again when it is whole.")
        self.encoding = encoding or json.detect_encoding(start)
        self._require_text(advice)

    def open(self, errors: str = "strict") -> TextIO:
        """From the start. Readers share one position, so only the latest can be used."""
        file = open(self._copy.fileno(), encoding=self.encoding, errors=errors, closefd=False)  # noqa: SIM115
        file.seek(0)
        return file

    def has_changed(self) -> bool:
        return not self.path.exists() or _version(self.path) != self._version

    def _require_text(self, advice: str) -> None:
        try:
            with self.open() as file:
                while piece := file.read(_PIECE):
                    if "\0" in piece:
                        raise UnicodeError
        except LookupError:
            raise ValueError(f"There is no text encoding called {self.encoding!r}.") from None
        except UnicodeError:
            where = self._first_bad_line()
            raise ValueError(f"{self.path} is not {self.encoding} text{where}. {advice}") from None

    def _first_bad_line(self) -> str:
        number = 1
        with suppress(UnicodeError), self.open(errors="replace") as file:
            while piece := file.readline(_PIECE):
                if "\0" in piece or "\N{REPLACEMENT CHARACTER}" in piece:
                    return f" (see line {number})"
                if piece.endswith("\n"):
                    number += 1
        return ""


def check_text(path: Path) -> str:
    """The file's encoding. Raises unless the whole file can be decoded."""
    return TextFile(path).encoding


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
