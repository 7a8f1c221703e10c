"""Ctrl-C can strike between any two lines, such as taking a block and recording who took it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end of the block. Keep the block short."""
    on_main_thread = threading.current_thread() is threading.main_thread()  # others get no signals
    handler = signal.getsignal(signal.SIGINT) if on_main_thread else None
    if not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
