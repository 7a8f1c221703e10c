"""Judging an answer to one of the short exercises, against `specifications.py`.

Only the value counts here, not its type: 3, 3.0 and tensor(3) are the same answer.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minipaged.learn.assembly import run_attempt
from minipaged.learn.attempts import NOT_YOUR_OWN, Attempt
from minipaged.learn.checking.check import Draw
from minipaged.learn.checking.compare import bulk
from minipaged.learn.checking.guard import owner_of
from minipaged.learn.checking.judge import Case, Judge, Trial, observe
from minipaged.learn.lesson_files import LESSONS, lesson_path
from minipaged.learn.specifications import EXERCISES
from minipaged.learn.verdict import Verdict

NUM_CASES = 400
MAX_LINES = 1_000_000


def judge_exercise(attempt: Attempt) -> Verdict:
    loaded = observe(attempt.name, lambda: run_attempt(attempt, {}), MAX_LINES)
    if loaded.failure:
        return Verdict("failed", loaded.failure.message)
    return grade(attempt.name, loaded.seen.get(attempt.name))


def grade(name: str, answer: Any) -> Verdict:
    if name not in EXERCISES:
        raise ValueError(f"There is no exercise called {name!r}. Keep the stub's name.")
    code = getattr(getattr(answer, "func", answer), "__code__", None)  # `func`: of a partial
    if code and owner_of(code.co_filename) == "minipaged":
        return Verdict("failed", NOT_YOUR_OWN)
    mistakes = [(hint, _trial(wrong)) for hint, wrong in EXERCISES[name].mistakes.items()]
    verdict = _judge_of(name).judge(_trial(answer), mistakes)
    return Verdict("not attempted") if "raised NotImplementedError" in verdict.hint else verdict


@functools.cache
def _judge_of(name: str) -> Judge:
    exercise, draw = EXERCISES[name], Draw(0)
    solutions = LESSONS / "solutions" / lesson_path(exercise.lesson).name
    functions = [
        n for n in ast.parse(solutions.read_bytes()).body if isinstance(n, ast.FunctionDef)
    ]
    (names,) = ([a.arg for a in each.args.args] for each in functions if each.name == name)
    cases = sorted((exercise.make_case(draw) for _ in range(NUM_CASES)), key=bulk)
    named = [dict(zip(names, case, strict=True)) for case in cases]
    return Judge(name, named, _trial(exercise.specification), MAX_LINES)


def _trial(answer: Callable[..., Any]) -> Trial:
    def trial(case: Case) -> dict[str, Any]:
        result = answer(*case.values())
        try:
            numbers = torch.as_tensor(result, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            return {"the result": result}
        takes_tensors = any(isinstance(each, Tensor) for each in case.values())
        is_whole = bool((numbers.frac() == 0).all())
        plain = (numbers.long() if is_whole else numbers).tolist()
        return {"the result": numbers if takes_tensors else plain}

    return trial
