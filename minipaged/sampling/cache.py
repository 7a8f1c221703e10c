"""A cache for what is slow to make from a text, such as a compiled grammar."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

LARGE_TEXT = 4000  # characters
CACHED_SMALL, CACHED_LARGE = 64, 16


class TextCache(Generic[T]):
    """Keeps the newest results. Threads that ask for one text at once wait for one call."""

    def __init__(self, make: Callable[[str], T], num_small: int = CACHED_SMALL) -> None:
        self._make, self._lock = make, threading.Lock()
        self._small = functools.lru_cache(num_small)(_new_entry)
        self._large = functools.lru_cache(CACHED_LARGE)(_new_entry)

    def __call__(self, text: str) -> T:
        with self._lock:
            lock, results = (self._large if len(text) > LARGE_TEXT else self._small)(text)
        with lock:
            if not results:
                results.append(self._make(text))
            return results[0]


def _new_entry(text: str) -> tuple[threading.Lock, list[Any]]:
    return threading.Lock(), []
