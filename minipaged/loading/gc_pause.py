"""Importing large libraries without Python's cycle collector running all the while."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MANY_OBJECTS = 50_000
FROZEN_BY_PYTHON = 1_000  # 3.12 starts with a few hundred. A program's own freeze takes thousands.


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
        if gc.get_count()[0] > MANY_OBJECTS and gc.get_freeze_count() < FROZEN_BY_PYTHON:
            # This makes them old without a search. As young ones, they would get two more.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
