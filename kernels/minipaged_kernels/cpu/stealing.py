"""Work stealing: cores differ in speed, so a thread that has finished helps the others.

Each thread owns an equal run of the tasks, and works from its front, so that it reads memory in
order. Then it takes what is left of the other runs, from their backs. A kernel makes the
counters, `taken = nothing_taken(threads)`, and each thread calls a helper that reads:

    for turn in range(threads):
        owner = (thread + turn) % threads
        start, stop = share(count, owner, threads)
        while True:
            task = take(taken, thread, owner, stop - start)
            if task < 0:  # Numba cannot compile `while (task := ...) >= 0`
                break
            ...  # do task `start + task`

A task computes its outputs from start to end, so their bits do not depend on who takes it.
"""

import numpy as np

from minipaged_kernels.cpu.jit import helper, inline
from minipaged_kernels.cpu.vector import address, atomic_add, atomic_load

# One 64-bit counter holds the tasks taken from both ends of a run, so that they change together.
FROM_FRONT, FROM_BACK = 1, 2**32
SPACING = 16  # counters lie 128 bytes apart, as cores would fight over a shared cache line


@helper
def nothing_taken(threads: int) -> np.ndarray:
    return np.zeros(threads * SPACING, np.int64)


@inline
def share(count: int, owner: int, threads: int) -> tuple[int, int]:
    """Rounded up, because thread 0 is usually the first to start."""
    return (count * owner + threads - 1) // threads, (count * (owner + 1) + threads - 1) // threads


@inline
def take(taken: np.ndarray, thread: int, owner: int, count: int) -> int:
    """One of the owner's `count` tasks that nobody else gets, or -1 if none is left."""
    counter = address(taken) + owner * SPACING
    back, front = divmod(atomic_load(counter), FROM_BACK)
    if front + back >= count:  # all cores can read a counter at once, but they add to it in turn
        return -1
    step = FROM_FRONT if thread == owner else FROM_BACK
    back, front = divmod(atomic_add(counter, step), FROM_BACK)
    if front + back >= count:
        return -1
    return front if thread == owner else count - 1 - back


@inline
def likely_next(task: int, thread: int, owner: int, count: int) -> int:
    """The task to prefetch for."""
    return (task + 1 if thread == owner else task - 1) % count
