"""Timing runs that take turns step by step, so that a change in the machine's speed hits all."""

import random
import time
from collections.abc import Iterator


def seconds_in_turns(runs: dict[str, Iterator[None]]) -> dict[str, float]:
    """Each run yields between its steps. A run is removed from `runs` when it ends."""
    seconds = dict.fromkeys(runs, 0.0)
    while runs:
        for case in random.sample(list(runs), len(runs)):
            start = time.perf_counter()
            try:
                next(runs[case])
            except StopIteration:
                del runs[case]
            seconds[case] += time.perf_counter() - start
    return seconds
