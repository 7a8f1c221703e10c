"""`learn.check`: the verdict on a short exercise, inside the lesson."""

import sys
from collections.abc import Callable
from typing import Any

from minipaged.learn.checking.exercises import grade
from minipaged.learn.specifications import EXERCISES


def check(answer: Callable[..., Any]) -> None:
    """Print the verdict on the exercise of this function's name. Never raises for a wrong one."""
    name = getattr(answer, "__name__", "")
    if name not in EXERCISES:  # a lambda or a partial goes by the variable that holds it
        variables = sys._getframe(1).f_globals
        name = next((each for each in EXERCISES if variables.get(each) is answer), name)
    print(grade(name, answer).describe(name))
