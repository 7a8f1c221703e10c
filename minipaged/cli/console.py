"""Output that survives any terminal."""

import io
import logging
import os
import re
import sys

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def prepare_console() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # rather than fail on Japanese
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logger = logging.getLogger("minipaged")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())


def printable(text: str) -> str:
    """A terminal obeys control characters, so a model's text must not bring any there."""
    if not sys.stdout.isatty():
        return text
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text.replace("\r", ""))
