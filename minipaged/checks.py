"""Checks of arguments and options, and errors that say in one line what went wrong."""

import dataclasses
import difflib
import functools
import math
import reprlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar, get_args

T = TypeVar("T")


def reject(name: str, expected: str, value: Any) -> NoReturn:
    raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    is_integer = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not is_integer or not low <= int(value) <= high:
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


def option(default: Any, help: str | None = None, **limits: Any) -> Any:
    """A dataclass field, limited by `choices` or by `low` and `high`. `help` is its flag's text."""
    return dataclasses.field(default=default, metadata={"help": help, "limits": limits})


def option_type(field: dataclasses.Field[Any]) -> Any:
    """`int`, for a field of `int | None`."""
    return (get_args(field.type) or [field.type])[0]


def check_options(options: Any) -> None:
    """Check each `option` of a dataclass by its type and limits. Numbers become Python's own."""
    for name, kind, may_be_none, limits in _declared_options(options.__class__):
        if (value := getattr(options, name)) is None and may_be_none:
            continue
        if kind is bool:
            flag(name, value)
        elif kind in (int, float):
            setattr(options, name, (integer if kind is int else number)(name, value, **limits))
        elif limits:
            one_of(name, value, **limits)


@functools.cache
def _declared_options(cls: Any) -> list[tuple[str, Any, bool, dict[str, Any]]]:
    return [
        (each.name, option_type(each), type(None) in get_args(each.type), each.metadata["limits"])
        for each in dataclasses.fields(cls)
        if each.metadata
    ]


def known_options(owner: str) -> Callable[[T], T]:
    """Make a dataclass answer an unknown keyword with a ValueError and a suggestion."""

    def decorate(cls: Any) -> Any:
        known, initialise = [field.name for field in dataclasses.fields(cls)], cls.__init__

        @functools.wraps(initialise)
        def checked(self: Any, /, **options: Any) -> None:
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


@contextmanager
def explain_failure(what: str) -> Iterator[None]:
    """Readers of damaged files raise errors of every kind. Make each a one-line ValueError."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what}: {summarise(error)}") from error


def summarise(error: BaseException) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:400] or type(error).__name__
