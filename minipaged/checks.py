"""Argument checks whose errors say what was expected and what arrived."""

import dataclasses
import difflib
import functools
import math
import reprlib
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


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


def known_options(owner: str) -> Callable[[T], T]:
    """Make a dataclass answer an unknown keyword with a ValueError and a suggestion."""

    def decorate(cls: Any) -> Any:
        known, initialise = [field.name for field in dataclasses.fields(cls)], cls.__init__

        @functools.wraps(initialise)
        def checked(self: Any, **options: Any) -> None:
            for name in options.keys() - known:
                close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
                hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(known)}."
                raise ValueError(f"{owner} has no option {name!r}. {hint}")
            initialise(self, **options)

        cls.__init__ = checked
        return cls

    return decorate


def _between(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
