"""Watching a learner's code as it runs: stop an endless loop, and notice a borrowed answer."""

import dis
import functools
import linecache
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import minipaged
import minipaged_kernels
from minipaged.learn.course.attempts import NOT_YOUR_OWN
from minipaged.learn.course.lesson_files import LESSONS, SOURCES

# "<string>" is the file of the methods that dataclasses generate.
_LIBRARIES = (
    "<frozen",
    "<string>",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)
_PACKAGES = [Path(each.__file__ or "").parent for each in (minipaged, minipaged_kernels)]
_GRADING = Path(__file__).parent


class Stopped(BaseException):
    """Not an Exception, so that the learner's own `except Exception` cannot swallow it."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@contextmanager
def guard(name: str, max_lines: int) -> Iterator[None]:
    """Lines are counted rather than seconds, so a slow machine gives the same verdict."""
    lines_run = 0.0

    def on_step(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal lines_run
        frame.f_trace_opcodes = True  # `while True: pass` never starts a new line
        lines_run += 1 if event == "line" else 0.05
        if lines_run > max_lines:
            # The end of a loop is where Python expects an interruption, as by Ctrl-C.
            is_end_of_loop = "JUMP_BACKWARD" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
            if is_end_of_loop or lines_run > 2 * max_lines:
                line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
                where = f", at `{line}`" if line else ""
                raise Stopped("loop", f"It never ends: it was still looping{where}.")
        return on_step

    def on_call(frame: FrameType, *_: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        owner = owner_of(code.co_filename)
        if owner == "library" and code.co_qualname != name:  # an answer may be made by `exec`
            return None
        is_this_answer = code.co_qualname.split(".")[0] == name
        is_borrowed = owner == "minipaged" or (owner in ("lesson", "solution") and is_this_answer)
        if is_borrowed and caller and owner_of(caller.f_code.co_filename) == "learner":
            raise Stopped("borrowed", NOT_YOUR_OWN)
        return on_step if owner == "learner" or is_this_answer else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


@functools.cache
def owner_of(filename: str) -> str:
    path = Path(filename)
    if path.parent.name == "solutions" and any(path.name == s.name for s in SOURCES.values()):
        return "solution"
    if path.is_relative_to(LESSONS):
        return "lesson"
    if path.is_relative_to(_GRADING):
        return "check"
    if any(map(path.is_relative_to, _PACKAGES)):
        return "minipaged"
    return "library" if filename.startswith(_LIBRARIES) else "learner"
