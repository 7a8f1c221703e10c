"""Runs of consecutive numbers."""

from collections.abc import Iterable


def spans(numbers: Iterable[int]) -> list[range]:
    """1, 2, 3, 7 gives range(1, 4) and range(7, 8)."""
    found: list[range] = []
    for number in numbers:
        start = found.pop().start if found and found[-1].stop == number else number
        found.append(range(start, number + 1))
    return found
