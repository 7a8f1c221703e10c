"""Compiling the kernels, caching them on disk, and running them on threads."""

import functools
import hashlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numba
import torch
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from minipaged_kernels.cpu.target import FEATURES, WIDTH
from minipaged_kernels.machine import usable_cores

logger = logging.getLogger("minipaged.kernels")

T = TypeVar("T")
Launch = tuple[Any, tuple[Any, ...]]  # a compiled function and its arguments

FEW_ROWS = 8  # a small operation on fewer is not worth a second thread
ALWAYS = sys.maxsize  # as `serial_below`, for a kernel that cannot be shared out

# Functions that only kernels call. Without `fastmath` the compiler may not reorder arithmetic,
# which is what keeps a row's result independent of the batch around it.
_HELPER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper = numba.njit(**_HELPER)
INLINE = {**_HELPER, "forceinline": True}
inline = numba.njit(**INLINE)

# The kernels, and the files whose constants are compiled into them.
COMPILED_FROM = (
    "cpu/*.py",
    "interface.py",
    "quantization.py",
    "experts.py",
    "gguf_types.py",
    "matrices.py",
)


def cache_key(package: Path) -> str:
    """Numba's own key misses an edit to a helper or a constant in another file."""
    digest = hashlib.sha256(repr([WIDTH, sorted(FEATURES)]).encode())
    for pattern in COMPILED_FROM:
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:10]


_CACHE_KEY = cache_key(Path(__file__).parents[1])

_NOT_CACHED = "Kernels are compiled at every start: set NUMBA_CACHE_DIR to a writable folder."

_launch_lock = threading.Lock()  # the workqueue layer aborts if two threads enter it


class _ThreadState(threading.local):
    thread_count = 0  # Numba keeps one for each calling thread
    recording: list[Launch] | None = None


_this_thread = _ThreadState()


@functools.cache
def thread_count() -> int:
    """Start Numba's threads, and give it and torch the same number of them."""
    # Threads spin while they wait for each other, so one too many costs far more than one too few.
    count = min(usable_cores(), torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if "NUMBA_THREADING_LAYER" not in os.environ:
        # On macOS, a second OpenMP beside torch's is reported to crash.
        numba.config.THREADING_LAYER = "workqueue" if sys.platform == "darwin" else "default"
        numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(count)
    torch.set_num_threads(count)  # second, as starting Numba's threads can raise it
    if sys.platform == "linux" and count > 1 and numba.threading_layer() == "workqueue":
        logger.warning("Numba is not using OpenMP, which slows decoding. Is libgomp1 installed?")
    return count


class Kernel:
    """A compiled function whose `prange` loop is spread over the threads.

    Waking them costs more than a little work does, so when the first argument has fewer than
    `serial_below` rows, a second build of the function runs on the calling thread.
    """

    def __init__(self, function: FunctionType, serial_below: int, typed_by: int) -> None:
        self.serial_below = serial_below
        self.typed_by = typed_by  # the one argument whose dtype may vary
        self.threaded = _jit(function, parallel=True)
        self.serial = _jit(function, parallel=False)
        self._built: set[Any] = set()

    def __call__(self, *arguments: Any) -> None:
        self.compile(*arguments)
        launch = self.serial if len(arguments[0]) < self.serial_below else self.threaded, arguments
        if _this_thread.recording is not None:
            _this_thread.recording.append(launch)
        _run([launch])

    def compile(self, *arguments: Any) -> None:
        """Both builds at once, so that no later step stalls."""
        if arguments[self.typed_by].dtype in self._built:
            return
        signature = tuple(numba.typeof(argument) for argument in arguments)
        thread_count()  # compiling starts the threads, so choose their layer first
        with _launch_lock, event.install_listener("numba:compile", _notice):
            if self.serial_below < ALWAYS:
                self.threaded.compile(signature)
            if self.serial_below:
                self.serial.compile(signature)
        self._built.add(arguments[self.typed_by].dtype)


def kernel(serial_below: int = 0, typed_by: int = 0) -> Callable[[Any], Kernel]:
    return lambda function: Kernel(function, serial_below, typed_by)


def record(forward: Callable[[], T]) -> Callable[[], T]:
    """A CUDA graph for the CPU: repeat `forward`'s kernel calls without the Python between them.

    They run on the same arrays each time. Whatever `forward` does outside kernels is not repeated.
    """
    launches = _this_thread.recording = []
    try:
        output = forward()
    finally:
        _this_thread.recording = None

    # The arguments' types cannot change either, so even looking at them can be skipped.
    direct = [
        (jitted.compile(tuple(map(numba.typeof, given))), given) for jitted, given in launches
    ]

    def replay() -> T:
        _run(direct)
        return output

    return replay


def _run(launches: list[Launch]) -> None:
    with _launch_lock:
        count = min(thread_count(), torch.get_num_threads())  # so that one call lowers both
        if _this_thread.thread_count != count:
            numba.set_num_threads(count)
            _this_thread.thread_count = count
        for function, arguments in launches:
            function(*arguments)


def _jit(function: FunctionType, parallel: bool) -> Any:
    # The cache file is named after the function, so each build gets a copy with its own name.
    copy = FunctionType(function.__code__, function.__globals__)
    copy.__qualname__ = f"{function.__name__}_{'threaded' if parallel else 'serial'}_{_CACHE_KEY}"
    jitted = numba.njit(copy, parallel=parallel, nogil=True, error_model="numpy")
    try:
        jitted._cache = _OptionalCache(copy)  # where `cache=True` puts Numba's own
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        _warn_once(_NOT_CACHED)
    return jitted


class _OptionalCache(FunctionCache):
    """A damaged or unwritable cache costs a compilation, and nothing else."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's version first imports all that it can compile, which takes longer than loading
        # every kernel. Compiled code needs only the runtime that allocates its arrays.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except Exception:  # it reads the index again, which may be damaged and read-only
            _warn_once(_NOT_CACHED)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


class _CompileNotice(event.Listener):
    def on_start(self, _: Any) -> None:
        _warn_once("Compiling the CPU kernels (about a minute). Later starts reuse them.")

    def on_end(self, _: Any) -> None:
        pass


_notice = _CompileNotice()
