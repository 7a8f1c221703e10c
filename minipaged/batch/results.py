"""The output: one JSON result a line, appended as each finishes. It is also the only checkpoint."""

import hashlib
import json
import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from minipaged.batch.lines import Line
from minipaged.batch.prompts import PromptFile

logger = logging.getLogger("minipaged")

FORMAT = 1
OPENING = b'{"format": %d, "line": ' % FORMAT  # of every record
LONGEST_RECORD = 2**28  # bytes
OPTION_FLAGS = "--format, --dtype, --kv-cache-dtype, --quantization or --max-model-len"


class ResultFile:
    """A record's `key` is a hash of its input line and of the run's settings.

    A rerun adds up the keys that it finds, and those that the same lines give now. If the sums
    agree, the file is this run's. That takes one byte of memory a line.

    `options` is a hash of what else can change an answer. It is apart from the key so that a
    stored file whose records have no `options` still resumes.
    """

    def __init__(
        self, path: Path, prompts: PromptFile, settings: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self.path = path
        self._settings = json.dumps(settings, sort_keys=True)
        self._options = _hash(json.dumps([prompts.kind, options], sort_keys=True), size=4)
        self._has_only_keys = False
        self.num_prompts = last_line = 0
        for line in prompts:
            self.num_prompts, last_line = self.num_prompts + 1, line.number
        if not self.num_prompts:
            raise ValueError(f"{prompts.path} holds no prompts.")
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file.")
        self.is_done = bytearray(last_line + 1)  # by line number
        with ExitStack() as opened:
            self._file = opened.enter_context(path.open("a+b"))
            try:
                opened.enter_context(FileLock(f"{path.resolve()}.lock", blocking=False))
            except Timeout:
                raise ValueError(f"Another run is writing to {path}.") from None
            self._resume(prompts)
            self._opened = opened.pop_all()

    def add(self, line: Line, fields: dict[str, Any]) -> None:
        record = {"format": FORMAT, "line": line.number, **fields, "key": self._key(line)}
        if not self._has_only_keys:
            record["options"] = self._options
        text = json.dumps(record, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # some readers end a line at these
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        self._file.write(text.encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._opened.close()

    def _key(self, line: Line) -> str:
        return _hash(f"{self._settings}\n{line.number}\n{line.text}", size=8)

    def _resume(self, prompts: PromptFile) -> None:
        """Changes the file only once it is known to be ours."""
        self._file.seek(0)
        whole_bytes = keys = 0
        while (text := self._file.readline(LONGEST_RECORD)).endswith(b"\n"):
            whole_bytes += len(text)
            if text.strip():
                keys += self._read_record(text)
        if not _is_torn_record(text) or self._file.read(1):
            self._refuse("is not a file of results")
        if keys != sum(int(self._key(line), 16) for line in prompts if self.is_done[line.number]):
            self._refuse("holds results of other prompts, another model or other settings")
        if self._has_only_keys:
            logger.warning(f"{self.path} is from a release that did not record {OPTION_FLAGS}.")
        self._file.truncate(whole_bytes)  # a kill may have torn the last record
        self._file.seek(whole_bytes)

    def _read_record(self, text: bytes) -> int:
        try:
            record = json.loads(text)
            version, number, key = record["format"], record["line"], int(record["key"], 16)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._refuse("is not a file of results, or has been edited")
        if version != FORMAT:
            self._refuse("was written by a later version of minipaged")
        if type(number) is not int or not 0 < number < len(self.is_done) or self.is_done[number]:
            self._refuse("holds results of other prompts")
        if record.get("options", self._options) != self._options:
            self._refuse(f"was made with another {OPTION_FLAGS}")
        if "options" not in record:
            self._has_only_keys = True
        self.is_done[number] = True
        return key

    def _refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"{self.path} {problem}. It is unchanged: choose another --output.")


def _hash(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=size).hexdigest()


def _is_torn_record(text: bytes) -> bool:
    if not OPENING.startswith(text[: len(OPENING)]):
        return False
    with suppress(ValueError, RecursionError):
        return "key" in json.loads(text)  # if it is whole, it lacks only its newline
    return True
