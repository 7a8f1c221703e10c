"""`learn.check`: the verdict on a short exercise, inside the lesson."""

from collections.abc import Callable
from typing import Any

from minipaged.learn.checking.exercises import grade


def check(answer: Callable[..., Any], name: str | None = None) -> None:
    """Print the verdict on the exercise of this function's name. Never raises for a wrong one."""
    name = name or answer.__name__
    print(grade(name, answer).describe(name))
