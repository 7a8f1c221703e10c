"""The output: one JSON result a line, appended as each finishes. It is also the only checkpoint."""

import json
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from minipaged.batch.identity import FORMAT, Identity
from minipaged.batch.json_files import parse_or_none
from minipaged.batch.lines import Line
from minipaged.batch.prompts import PromptFile

Json = dict[str, Any]

FORMATS = range(1, FORMAT + 1)
OPENINGS = [b'{"format": %d, "line": ' % each for each in FORMATS]  # of every record
LONGEST_RECORD = 2**28  # bytes


class ResultFile:
    """A record's `key` is a hash of its input line and of the run's settings.

    A rerun adds up the keys that it finds, and those that the same lines give now. If the sums
    agree, the file is this run's. That takes one byte of memory a line.
    """

    def __init__(
        self, path: Path, prompts: PromptFile, identity: Identity, models_date: float = 0
    ) -> None:
        """`models_date` stands in for a fingerprint: nothing is added to a file that is older."""
        self.path, self._identity, self._models_date = path, identity, models_date
        self.is_done = bytearray(prompts.last_number + 1)  # by line number
        path.open("ab").close()  # a path that cannot be written gets no lock file
        with ExitStack() as opened:
            try:
                opened.enter_context(FileLock(f"{path.resolve()}.lock", blocking=False))
            except Timeout:
                raise ValueError(f"Another run is writing to {path}.") from None
            self._resume(prompts)
            self._file = opened.enter_context(path.open("ab"))
            self._size = path.stat().st_size
            self._opened = opened.pop_all()

    def add(self, line: Line, fields: Json, was_cut_off: bool = False) -> None:
        """Fields with an `error` are no result: the next run drops them, and tries again."""
        identity = self._identity
        record = {"format": identity.format, "line": line.number, **fields}
        record |= {"key": identity.key(line), **identity.marks}
        text = json.dumps(record | identity.limit if was_cut_off else record, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # some readers end a line at these
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        self._size += self._file.write(text.encode() + b"\n")
        self._file.flush()
        self.is_done[line.number] = not fields.get("error")

    def close(self) -> None:
        self._opened.close()

    def require_intact(self) -> None:
        """An editor that saves the file puts a new one in its place, and ours then has no name."""
        if not self.path.exists() or self.path.stat().st_size != self._size:
            raise ValueError(f"Another program changed {self.path} during the run. Run again.")

    def _resume(self, prompts: PromptFile) -> None:
        """Changes the file only once it is known to be ours."""
        whole_bytes = keys = 0
        has_errors = False
        with self.path.open("rb") as file:
            while (text := file.readline(LONGEST_RECORD)).endswith(b"\n"):
                whole_bytes += len(text)
                if text.strip():
                    record, key = self._read_record(text)
                    if record.get("error"):
                        has_errors = True
                    else:
                        self._mark_done(record)
                        keys += key
            if not _is_torn_record(text) or file.read(1):
                self._refuse("is not a file of results")
        done = (line for line in prompts if self.is_done[line.number])
        if keys != sum(int(self._identity.key(line), 16) for line in done):
            self._refuse("holds results of other prompts, another model or other settings")
        if sum(self.is_done) < prompts.count:
            self._require_older_model()
        if text:  # a kill has torn the last record
            os.truncate(self.path, whole_bytes)
        if has_errors:
            _drop_errors(self.path.resolve())

    def _require_older_model(self) -> None:
        if self._models_date > self.path.stat().st_mtime:
            raise ValueError(
                f"The model's files are newer than {self.path}, so another model may have made it. "
                "It is unchanged: choose another --output. Or, if the model was only copied, renew "
                f"the date of the results: touch {self.path}"
            )

    def _read_record(self, text: bytes) -> tuple[Json, int]:
        try:
            record = json.loads(text)
            version, _, key = record["format"], record["line"], int(record["key"], 16)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._refuse("is not a file of results, or has been edited")
        if version not in FORMATS:
            self._refuse("was written by a later version of minipaged")
        return record, key

    def _mark_done(self, record: Json) -> None:
        number = record["line"]
        if type(number) is not int or not 0 < number < len(self.is_done) or self.is_done[number]:
            self._refuse("holds results of other prompts")
        if conflict := self._identity.conflict(record):
            self._refuse(conflict)
        self.is_done[number] = True

    def _refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"{self.path} {problem}. It is unchanged: choose another --output.")


def first_record(path: Path) -> Json:
    """Empty, unless the file begins with a whole one."""
    if not path.exists():
        return {}
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file.")
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(LONGEST_RECORD), b"")
        text = next((each for each in lines if each.strip()), b"")
    record = parse_or_none(text)
    return record if isinstance(record, dict) and "key" in record and text.endswith(b"\n") else {}


def _drop_errors(path: Path) -> None:
    """Through a new file, so that a kill leaves either all the old records or all the new."""
    descriptor, name = tempfile.mkstemp(prefix=f"{path.name}.", suffix=".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as new, path.open("rb") as old:
            new.writelines(text for text in old if text.strip() and not _is_error(text))
            new.flush()
            os.fsync(descriptor)
        shutil.copymode(path, name)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def _is_error(text: bytes) -> bool:
    return bool(json.loads(text).get("error"))


def _is_torn_record(text: bytes) -> bool:
    if not any(opening.startswith(text[: len(opening)]) for opening in OPENINGS):
        return False
    with suppress(ValueError, RecursionError):
        return "key" in json.loads(text)  # if it is whole, it lacks only its newline
    return True
