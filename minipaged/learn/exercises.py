"""Checking exercises on fresh random inputs, and naming the likely mistake.

Spoiler: the specifications in `specifications.py` give the answers away, if slowly.
"""

import copy
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from minipaged.learn.specifications import EXERCISES

TRIALS = 200


class Verdict(NamedTuple):
    status: str  # "passed", "failed" or "not attempted"
    hint: str = ""


def check(answer: Callable[..., Any]) -> None:
    """Print the verdict on the exercise of this function's name. Never raises for a wrong one."""
    status, hint = grade(answer.__name__, answer)
    print(f"{answer.__name__}: {status}. {hint}".strip())


def grade(name: str, answer: Callable[..., Any]) -> Verdict:
    if name not in EXERCISES:
        raise ValueError(f"There is no exercise called {name!r}. Keep the stub's name.")
    exercise, rng = EXERCISES[name], random.Random()
    cases = [exercise.make_case(rng) for _ in range(TRIALS)]
    results = []
    for case in cases:
        try:
            results.append(answer(*copy.deepcopy(case)))
        except NotImplementedError:
            return Verdict("not attempted")
        except Exception as error:
            return Verdict("failed", f"{_call(name, case)} raised {type(error).__name__}: {error}")

    for case, result in zip(cases, results, strict=True):
        if not _same(result, expected := exercise.specification(*case)):
            example = f"{_call(name, case)} gave {_brief(result)}, not {_brief(expected)}."
            for hint, mistake in exercise.mistakes.items():
                if all(_same(r, mistake(*c)) for c, r in zip(cases, results, strict=True)):
                    return Verdict("failed", f"{hint} {example}")
            return Verdict("failed", example)
    return Verdict("passed")


def _same(result: Any, expected: Any) -> bool:
    try:
        ours, theirs = (torch.as_tensor(x, dtype=torch.float64) for x in (result, expected))
    except (TypeError, ValueError, RuntimeError):
        return False
    tolerance = 1e-4 if torch.as_tensor(expected).is_floating_point() else 0
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, 0, tolerance, equal_nan=True)


def _call(name: str, case: tuple[Any, ...]) -> str:
    return f"{name}({', '.join(map(_brief, case))})"


def _brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    if isinstance(value, torch.Tensor) and len(text) > 70:
        return f"a tensor {list(value.shape)}"
    return text[:200]
