"""Importing large libraries without Python's cycle collector running all the while."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MANY_OBJECTS = 50_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """torch and Transformers make 400,000 lasting objects, which it would search over and over."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > MANY_OBJECTS > gc.get_freeze_count():  # a caller's freeze stays
            # This makes them old without a search. As young ones, they would get two more.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
