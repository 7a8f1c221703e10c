"""A lock at which threads take turns."""

import threading


class Turns:
    """With a plain lock, a thread that releases and retakes it in a loop keeps the others out.

    Here whoever is next holds the gate while waiting. A thread may enter again while inside, as
    the garbage collector does when it closes an abandoned stream in the middle of a step.
    """

    def __init__(self) -> None:
        self._gate = threading.RLock()
        self._lock = threading.RLock()
        self._inside = threading.local()

    def __enter__(self) -> None:
        depth = getattr(self._inside, "depth", 0)
        self._inside.depth = depth + 1
        with self._lock if depth else self._gate:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        self._inside.depth -= 1
