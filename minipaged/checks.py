"""Argument checks whose errors say what was expected and what arrived."""

import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, NoReturn


def reject(name: str, expected: str, value: Any) -> NoReturn:
    raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        reject(name, f"an integer{_between(low, high)}", value)
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    # The second test fails for NaN, for infinities and for whatever float32 cannot hold.
    if not is_number or not -1e38 < value < 1e38 or not low <= value <= high:
        reject(name, f"a finite number{_between(low, high)}", value)
    return float(value)


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        reject(name, "True or False", value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        reject(name, " or ".join(map(repr, choices)), value)


def _between(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
