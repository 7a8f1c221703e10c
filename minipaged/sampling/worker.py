"""Running a function in another process, within a limit on processor time.

A user's schema or grammar can keep a library's native code busy for ever, or overflow its stack.
A thread cannot be stopped, but a process can. Workers are kept between jobs, so only the first
waits for one to start.
"""

import atexit
import faulthandler
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

MOST_IDLE_WORKERS = 4
WATCH_SECONDS = 0.02  # between two looks at a busy worker's processor time
ORPHAN_SECONDS = 300  # of wall time for a job, in case the process that watches it has been killed
GREETING = "The worker's id is"


class OutOfTimeError(ValueError):
    pass


class CrashError(ValueError):
    pass


class _Account(threading.local):
    worker_seconds = 0.0
    deadline = math.inf  # a reading of `processor_time`


_account = _Account()
_idle: deque["_Worker"] = deque()


def processor_time() -> float:
    """The seconds that this thread has used, and workers on its behalf."""
    return time.thread_time() + _account.worker_seconds


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """All of this thread's jobs inside it share these seconds. An outer limit still holds."""
    outer = _account.deadline
    _account.deadline = min(outer, processor_time() + seconds)
    try:
        yield
    finally:
        _account.deadline = outer


def run(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, inside a `time_limit`. Whatever it raises arrives as a ValueError.

    The worker imports the function's module, which therefore should not import torch.
    """
    seconds = _account.deadline - processor_time()
    assert seconds < math.inf
    if seconds <= 0:
        raise OutOfTimeError
    worker = _take_worker()
    try:
        result, error = worker.call(function, arguments, seconds)
    except BaseException:  # also Ctrl-C, after which its reply would go to the next job
        worker.close()
        raise
    if len(_idle) < MOST_IDLE_WORKERS:
        _idle.append(worker)
    else:
        worker.close()
    if error is not None:
        raise ValueError(error)
    return result


def _take_worker() -> "_Worker":
    with suppress(IndexError):  # none is idle
        while (worker := _idle.pop()).process.poll() is not None:
            worker.close()
        return worker
    return _Worker()


class _Worker:
    process: Any  # a `Popen`

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        assert self.process.stdout
        for line in self.process.stdout:  # a `sitecustomize` or a `.pth` file may print first
            if line.startswith(GREETING.encode()):
                # It sends its id, because on Windows `self.process` may be only a launcher.
                self._python = psutil.Process(int(line.split()[-1]))
                return
        self.process.kill()
        self.process.communicate()
        raise RuntimeError(f"`{sys.executable} -m {__name__}` did not start.")

    def call(self, function: Any, arguments: Any, seconds: float) -> tuple[Any, str | None]:
        start, is_over, is_late = self._seconds_used(), threading.Event(), threading.Event()

        def watch() -> None:
            while not is_over.wait(WATCH_SECONDS):
                if self._seconds_used() - start > seconds:
                    is_late.set()
                    return self._kill()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            pickle.dump((function, arguments), self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            reply = None
        finally:
            is_over.set()
            watcher.join()
        if reply is None or is_late.is_set():
            _account.worker_seconds += seconds
            raise OutOfTimeError if is_late.is_set() else CrashError
        result, error, seconds_used = reply
        _account.worker_seconds += seconds_used
        return result, error

    def _seconds_used(self) -> float:
        try:
            times = self._python.cpu_times()
        except psutil.Error:  # it has crashed, which `call` is about to see
            return 0.0
        return times.user + times.system

    def _kill(self) -> None:
        with suppress(psutil.Error):
            self._python.kill()

    def close(self) -> None:
        self._kill()
        with suppress(OSError):  # a job may be half written
            self.process.stdin.close()
        self.process.stdout.close()
        self.process.wait()


@atexit.register
def _close_idle_workers() -> None:
    while _idle:
        _idle.pop().close()


if hasattr(os, "register_at_fork"):  # two processes must not write into one pipe
    os.register_at_fork(after_in_child=_idle.clear)


def _work() -> None:
    """The worker's program. It ends with an EOFError when its parent closes the pipe, or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C reaches this process too
    print(f"\n{GREETING} {os.getpid()}", flush=True)
    jobs, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr  # nothing but replies may follow
    while True:
        start, result, error = time.process_time(), None, None
        function, arguments = pickle.load(jobs)
        faulthandler.dump_traceback_later(ORPHAN_SECONDS, exit=True)
        try:
            result = function(*arguments)
        except Exception as raised:
            error = str(raised) if isinstance(raised, ValueError) else repr(raised)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump((result, error, time.process_time() - start), replies)
        replies.flush()


if __name__ == "__main__":
    _work()
