"""Deferring Ctrl-C. Python can raise it between any two lines, such as the one that takes a block
and the one that records who took it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _Deferral:
    """The SIGINT handler while Ctrl-C is deferred."""

    active: "_Deferral | None" = None

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self.pending: tuple[Any, ...] | None = None
        self.unless_repeated = False

    def __call__(self, *arguments: Any) -> None:
        is_repeated, self.pending = self.pending is not None, arguments
        if is_repeated and self.unless_repeated:
            self.unless_repeated = False  # so that a third cannot interrupt the clean-up
            self.deliver()

    def deliver(self) -> None:
        arguments, self.pending = self.pending, None
        if arguments:
            self.handler(*arguments)


@contextmanager
def defer_interrupts(unless_repeated: bool = False) -> Iterator[None]:
    """Raise a Ctrl-C only when the outermost such block ends.

    With `unless_repeated`, a second Ctrl-C is raised at once. That is for code which may be stuck,
    and which is safe to abandon.
    """
    if not _on_main_thread():  # other threads get no signals
        yield
    elif deferral := _Deferral.active:
        outer, deferral.unless_repeated = deferral.unless_repeated, unless_repeated
        try:
            yield
        finally:
            deferral.unless_repeated = outer
    elif callable(handler := signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, deferral := _Deferral(handler))
        _Deferral.active, deferral.unless_repeated = deferral, unless_repeated
        try:
            yield
        finally:
            _Deferral.active, deferral.unless_repeated = None, False
            signal.signal(signal.SIGINT, handler)
            deferral.deliver()
    else:  # SIGINT is ignored, or ends the process
        yield


def raise_deferred_interrupt() -> None:
    """Call at a point inside `defer_interrupts` where it is safe to stop."""
    if _Deferral.active and _on_main_thread():
        _Deferral.active.deliver()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
